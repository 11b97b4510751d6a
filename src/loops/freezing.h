#pragma once

#include <set>
#include <string>

#include "loops/loop_program.h"

namespace graphopt {

// A buffer is frozen if it depends on no symbolic size, and only on constants, and on parameters
// and module buffers that neither the graph writes nor `changing` names. This marks such buffers,
// and moves the steps that compute them to the front, where the runtime runs them once for all
// calls.
void freeze_weights(LoopProgram& program, const Graph& graph,
                    const std::set<std::string>& changing);

}  // namespace graphopt
