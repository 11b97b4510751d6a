#pragma once

#include "graphopt/target.h"

namespace graphopt {

// Replaces PyTorch's attention for GPUs, together with its backward, where the target does not take
// it and libtorch may not. It becomes graphopt's own op if the target generates that, and otherwise
// or if its bias needs a gradient, a formula.
void replace_gpu_attention(Graph& graph, const Target& target, bool may_call_libtorch);

// Writes out the CPU's fused attention where a rule has put it on a GPU, which has no kernel for
// it.
void expand_misplaced_attention(Graph& graph);

}  // namespace graphopt
