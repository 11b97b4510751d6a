// --train
#pragma once

#include "graphopt/graph.h"

namespace graphopt {

// Derives the gradients of the parameters and arguments that needed one when the model was saved.
// If none did, or the file does not say, all that can have one get it. A graph that has a backward
// stays as it is.
void make_trainable(Graph& graph);

}  // namespace graphopt
