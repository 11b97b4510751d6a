// Cheaper ways to some gradients, which pay only on a GPU.
#pragma once

#include "graphopt/target.h"

namespace graphopt {

// Has max pooling's gradient gather, where it would scatter, and forward save narrower indices.
void gather_pooling_gradients(Graph& graph, const Target& target);

// Under autocast, a weight's gradient is a half-precision product that is then widened. This has
// the product write f32 itself, which saves a pass over the weight and a rounding.
void widen_weight_gradients(Graph& graph);

}  // namespace graphopt
