#pragma once

#include <string>

namespace graphopt {

// A line each on graphopt, PyTorch, g++, oneDNN and CUDA: the version and the place, or what its
// absence costs.
std::string describe_surroundings();

}  // namespace graphopt
