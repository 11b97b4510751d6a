#pragma once

#include "loops/loop_program.h"

namespace graphopt {

// Lowering updates a tensor by copying it and writing to the copy. This writes to the original
// instead, if that is a temporary or an input that is to be overwritten anyway. The copy stays only
// if the old value is still read, and then serves those reads.
void update_in_place(LoopProgram& program);

}  // namespace graphopt
