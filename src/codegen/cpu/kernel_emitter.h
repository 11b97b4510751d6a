#pragma once

#include "codegen/backend.h"

namespace graphopt::cpu {

// The body of a runtime::KernelFunction. `kernel` has been scheduled.
KernelSource emit_kernel(const Kernel& kernel);

}  // namespace graphopt::cpu
