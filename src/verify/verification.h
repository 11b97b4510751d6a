// --verify
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

// Compares the library with what libtorch makes of the .pt2 or TorchScript file at `archive`, or
// of `original` if that path is empty, and returns the largest relative error. If that is more
// than rounding explains, it throws a CheckError that names the first step of rewriting at fault.
// `library_after` compiles the graph with only so many steps taken.
double verify_against_torch(const Graph& original, const std::filesystem::path& archive,
                            const std::vector<std::string>& steps,
                            const std::function<std::string(size_t)>& library_after);

}  // namespace graphopt
