// Turns a pair whose metadata describes an optimizer into a whole training step.
#pragma once

#include "graphopt/graph.h"

namespace graphopt {

// Removes the gradients that the optimizer does not use, so that forward saves nothing for them.
void drop_unused_gradients(Graph& graph);

// Makes backward a part of forward, with a tangent of 1, and each gradient a write to its parameter
// and that parameter's state. The nodes that it adds are not decomposed.
void make_whole_step(Graph& graph);

}  // namespace graphopt
