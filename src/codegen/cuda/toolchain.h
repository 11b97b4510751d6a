#pragma once

#include <filesystem>

#include "codegen/backend.h"

namespace graphopt::cuda {

// $GRAPHOPT_NVCC, or else the first under $CUDA_HOME, on PATH or in /usr/local/cuda. May be empty.
std::filesystem::path find_nvcc();

// Compiles with nvcc the kernels, and the sources of the runtime that they need. `arch` is such as
// "sm_90", or "native" or "portable".
SharedBytes build_library(const Backend& backend, const Source& source,
                          const std::vector<Input>& inputs, const std::string& arch,
                          const Progress& progress,
                          std::vector<std::filesystem::path>& kernel_files);

}  // namespace graphopt::cuda
