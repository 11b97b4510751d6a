#pragma once

#include "codegen/backend.h"

namespace graphopt::cuda {

// Compiles with nvcc the kernels, and the sources of the runtime that they need. `arch` is such as
// "sm_90", or "native" or "portable".
std::string build_library(const Backend& backend, const Source& source,
                          const std::vector<Input>& inputs, const std::string& arch,
                          const Progress& progress);

}  // namespace graphopt::cuda
