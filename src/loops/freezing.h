#pragma once

#include "loops/loop_program.h"

namespace graphopt {

// Marks the buffers that depend on nothing but constants and the parameters and buffers that the
// graph leaves unchanged, and moves the steps that compute them to the front.
void freeze_weights(LoopProgram& program, const Graph& graph);

}  // namespace graphopt
