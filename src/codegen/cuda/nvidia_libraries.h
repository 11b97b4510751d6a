// Where NVIDIA's libraries are, other than where nvcc looks by itself. Those that pip has installed
// for PyTorch come first, since a process can load only one of each.
#pragma once

#include <filesystem>

#include "support/process.h"

namespace graphopt::cuda {

struct NvidiaLibrary {
  std::string file;  // with its version, since pip's packages have no other name for it
  Command include_options;
  std::filesystem::path folder;  // may be empty
  std::string identity;          // changes with its headers' version
};

// `major` is the toolkit's version, such as "13".
NvidiaLibrary find_cublas(const std::string& major);

// $GRAPHOPT_CUDNN overrides pip's. The frontend is graphopt's own copy, or else pip's.
NvidiaLibrary find_cudnn();

}  // namespace graphopt::cuda
