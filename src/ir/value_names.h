#pragma once

#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

// A distinct identifier for each value, by id, that depends only on the graph's contents.
std::vector<std::string> unique_value_names(const Graph& graph);

}  // namespace graphopt
