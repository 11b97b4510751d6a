#pragma once

#include "loops/loop_program.h"

namespace graphopt::cuda {

// A reduction of a few long rows would leave most of a GPU idle. This cuts each into pieces that
// are rows of their own, and then reduces the pieces' results.
void split_long_rows(LoopProgram& program);

}  // namespace graphopt::cuda
