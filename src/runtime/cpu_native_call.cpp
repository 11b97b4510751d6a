#include "runtime/native_call.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

void parallel_for(int64_t count, int64_t grain, graphopt_task* task, void* context) {
  if (count <= 0) return;
  const int64_t pieces = count / std::max<int64_t>(grain, 1);
  on_workers(std::min<int64_t>(omp_get_max_threads(), pieces), [&](int worker, int workers) {
    const Interval own = share(count, worker, workers);
    task(context, own.begin, own.end, worker);
  });
}

}  // namespace

RoutinePointer make_native_call(const RoutineSpec& spec) {
  return make_native_call(spec, {.parallel_for = parallel_for});
}

}  // namespace graphopt::runtime
