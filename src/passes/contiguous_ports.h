#pragma once

#include "graphopt/graph.h"

namespace graphopt {

// Has the graph take contiguous inputs, and give each output contiguous storage of its own.
void make_ports_contiguous(Graph& graph);

}  // namespace graphopt
