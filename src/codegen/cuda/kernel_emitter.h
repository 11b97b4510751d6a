#pragma once

#include "codegen/backend.h"

namespace graphopt::cuda {

// Defines the kernel `run`, and a runtime::LaunchFunction `launch`. `kernel` has been scheduled.
KernelSource emit_kernel(const Kernel& kernel, const std::vector<Buffer>& buffers);

}  // namespace graphopt::cuda
