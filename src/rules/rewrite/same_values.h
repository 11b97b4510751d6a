// Tries out whether two parts of a graph compute the same.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

// Runs in libtorch what leads from `leaves` to the pairs, on made-up numbers of several magnitudes.
// Each leaf gets the numbers of the value that it maps to. False if the two values of a pair differ
// by more than rounding, or cannot be computed from the leaves by ATen ops.
bool have_same_values(Graph& graph, const std::vector<std::pair<Value*, Value*>>& pairs,
                      const std::map<const Value*, const Value*>& leaves);

}  // namespace graphopt::rules
