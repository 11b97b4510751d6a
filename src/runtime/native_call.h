// Calls a user's C function, as graphopt/kernel.h describes.
#pragma once

#include "graphopt/kernel.h"
#include "runtime/routine.h"

namespace graphopt::runtime {

// What a device offers a kernel. Either may be null.
struct NativeFacilities {
  decltype(graphopt_kernel_call::parallel_for) parallel_for = nullptr;
  void* (*stream)() = nullptr;
};

RoutinePointer make_native_call(const RoutineSpec& spec, NativeFacilities facilities);

}  // namespace graphopt::runtime
