// Ops that are wanted whole, in a graph that may have them in pieces.
#pragma once

#include <string>
#include <vector>

#include "rules/engine.h"

namespace graphopt::rules {

// Puts the named ops back together, in a graph that has not been simplified yet. Names are as in
// Graph::keep; one that no built-in rule serves is passed over. Only in a graph that is still as
// it was captured can a formula's backward be found, and replaced too.
void recompose(Graph& graph, Engine& engine, const std::vector<std::string>& wanted,
               bool is_as_captured);

// Adds the ops to Graph::keep, with those that compute their gradients. Throws an UnsupportedError
// if one is in pieces that `recompose` has left.
void keep_whole(Graph& graph, const std::vector<std::string>& names);

}  // namespace graphopt::rules
