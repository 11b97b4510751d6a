// How each of the three parts that include libtorch's headers is compiled. That interface changes
// with every release, so they are installed as source. cmake/TorchParts.cmake builds them alike.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "libtorch/installation.h"

namespace graphopt::libtorch {

struct Part {
  std::string name;                  // for messages
  std::string prebuilt_file;         // what CMake would call it
  std::filesystem::path sources;     // a folder, whose .cpp files are compiled as one unit
  std::vector<std::string> options;  // for g++, after those that all parts share
};

// Runs ops in libtorch: src/bridge.
Part bridge();
// Reads .pt2 and TorchScript files: src/frontend/torch.
Part readers();
// Calls compiled libraries from the Python that has these headers: python/native.
Part python_extension(const std::filesystem::path& python_headers);

// Stands for everything that decides whether a built part still fits: its sources, and PyTorch.
std::string fingerprint(const Part& part, const Installation& torch);

// Returns the shared library's bytes, or throws a SystemError.
std::string build(const Part& part, const Installation& torch);

}  // namespace graphopt::libtorch
