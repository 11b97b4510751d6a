#pragma once

#include "runtime/routine.h"

namespace graphopt::runtime::cuda {

// For routines that are built from products.
RoutinePointer make_product(Routines::Matmul matmul, DLDevice device);

// By graphopt's own kernel, which takes any strides, but has no tensor cores.
RoutinePointer make_tiled_product(const Routines::Matmul& matmul);

}  // namespace graphopt::runtime::cuda
