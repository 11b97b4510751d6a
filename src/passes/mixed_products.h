// Moves autocast's casts of weights and of their gradients into the products, where they cost no
// pass over memory.
#pragma once

#include "graphopt/graph.h"

namespace graphopt {

// A weight's gradient is a half-precision product that is then widened. This has the product write
// f32 itself, which also saves a rounding.
void widen_weight_gradients(Graph& graph);

// Has a product read an f32 parameter itself, in the place of its cast to bf16. Forward then saves
// no such copy for backward. Only the CPU gains from it.
void read_weights_uncast(Graph& graph);

}  // namespace graphopt
