// A whole training step is a graph without a backward. It is lowered as a pair all the same, or
// else what backward recomputes would be fused with forward again, and held until it is used.
#pragma once

#include <memory>

#include "loops/loop_program.h"

namespace graphopt {

// A copy, with its nodes in the same order, in which those after the outputs are backward.
std::unique_ptr<Graph> split_after_outputs(const Graph& step);

// The last backward node that can fail although forward has not, or null.
const Node* last_risk_in_backward(const LoopProgram& program);

}  // namespace graphopt
