#pragma once

#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

// For each output, whether backward reads its storage. In a graph as it was captured, these are the
// outputs that eager saves. The caller may write to any other before backward runs.
std::vector<bool> saved_outputs(const Graph& graph);

// As the public `partition`, with the answer of saved_outputs from before the graph was rewritten.
void partition(Graph& graph, double memory_budget, const std::vector<bool>& may_save_output);

}  // namespace graphopt
