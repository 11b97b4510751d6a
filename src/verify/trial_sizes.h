// The sizes at which --verify tries a graph.
#pragma once

#include <functional>
#include <string>

#include "graphopt/graph.h"

namespace graphopt {

// Calls `visit` with copies of the graph that have larger and smaller sizes than its examples, as
// far as its bounds and guards allow any. `sizes` is as "N = 5, S = 9".
void for_other_sizes(const Graph& graph,
                     const std::function<void(const Graph&, const std::string& sizes)>& visit);

}  // namespace graphopt
