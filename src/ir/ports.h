// Edits of a graph's exits and tangents, which only a change of its phases needs.
#pragma once

#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

void replace_exits(Graph& graph, const std::vector<Exit>& exits);

// They must be unused.
void remove_tangents(Graph& graph);

}  // namespace graphopt
