#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

// How often forward has each of the standard patterns that it has at all.
std::vector<std::pair<std::string, int64_t>> count_standard_patterns(const Graph& graph);

}  // namespace graphopt::rules
