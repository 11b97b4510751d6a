#include "runtime/native_call.h"

#include "runtime/cuda/context.h"

namespace graphopt::runtime {

RoutinePointer make_cuda_native_call(const RoutineSpec& spec) {
  return make_native_call(spec, {.stream = []() -> void* { return cuda::stream(); }});
}

}  // namespace graphopt::runtime
