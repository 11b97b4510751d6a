#pragma once

#include "loops/loop_program.h"

namespace graphopt {

// A buffer is frozen if it depends only on constants, and on parameters and module buffers that the
// graph never writes. This marks such buffers, and moves the steps that compute them to the front,
// where the runtime runs them once instead of on every call.
void freeze_weights(LoopProgram& program, const Graph& graph);

}  // namespace graphopt
