#pragma once

#include <functional>
#include <string>

#include "codegen/cpu/source.h"

namespace graphopt::cpu {

using Progress = std::function<void(int done, int total)>;

// Compiles and links with the system's C++ compiler, and returns the library's bytes. It holds the
// stored weights of `inputs`.
std::string build_library(const Source& source, const std::vector<Input>& inputs,
                          const std::string& arch, const Progress& progress);

}  // namespace graphopt::cpu
