// Ops that are wanted whole, in a graph that may have them in pieces.
#pragma once

#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

// Puts the named ops back together, in a graph that has not been simplified yet. Names are as in
// Graph::keep; one that no built-in rule serves is passed over.
void recompose(Graph& graph, const std::vector<std::string>& wanted);

// Adds the ops to Graph::keep, with those that compute their gradients. Throws an UnsupportedError
// if capture has left one in pieces that `recompose` cannot put together.
void keep_whole(Graph& graph, const std::vector<std::string>& names);

}  // namespace graphopt::rules
