#pragma once

#include "graphopt/target.h"

namespace graphopt {

// Has max pooling's gradient gather, where it would scatter, and forward save narrower indices.
// That pays only on a GPU.
void gather_pooling_gradients(Graph& graph, const Target& target);

}  // namespace graphopt
