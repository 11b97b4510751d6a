#pragma once

#include <string>

#include "codegen/cpu/source.h"

namespace graphopt::cpu {

// Compiles the source on all cores, links the runtime in, and returns the shared library's bytes.
// The compiler is $GRAPHOPT_CXX, or else the one that built graphopt.
std::string build_library(const Source& source, const std::vector<Input>& inputs,
                          const std::string& arch);

}  // namespace graphopt::cpu
