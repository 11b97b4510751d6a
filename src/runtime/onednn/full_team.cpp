#include <omp.h>

#include <memory>
#include <utility>
#include <vector>

#include "runtime/onednn/onednn.h"

namespace graphopt::runtime {
namespace {

bool gets_full_team(int threads) {
  if (omp_get_max_threads() != threads) return false;
  return threads == 1 || (omp_in_parallel() == 0 && omp_get_dynamic() == 0 &&
                          omp_get_max_active_levels() > 0 && omp_get_thread_limit() >= threads);
}

class WithFullTeam final : public Routine {
 public:
  WithFullTeam(RoutinePointer onednn, std::function<RoutinePointer()> make_own)
      : onednn_(std::move(onednn)), make_own_(std::move(make_own)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return onednn_->scratch_bytes(); }

  [[nodiscard]] bool calls_out() const override { return true; }

  void run(void* const* data, std::byte* scratch) const override {
    if (gets_full_team(planned_threads_)) {
      onednn_->run(data, scratch);
      return;
    }
    // This fallback is so rare that it is made on the spot, and no plan pays for it in advance.
    struct alignas(64) Line {};
    const RoutinePointer own = make_own_();
    std::vector<Line> memory((own->scratch_bytes() / sizeof(Line)) + 1);
    own->run(data, reinterpret_cast<std::byte*>(memory.data()));
  }

 private:
  RoutinePointer onednn_;
  std::function<RoutinePointer()> make_own_;
  int planned_threads_ = omp_get_max_threads();
};

}  // namespace

RoutinePointer with_full_team(RoutinePointer onednn,
                              const std::function<RoutinePointer()>& make_own) {
  return std::make_unique<WithFullTeam>(std::move(onednn), make_own);
}

}  // namespace graphopt::runtime
