#pragma once

#include "loops/loop_program.h"

namespace graphopt {

// Lowering updates part of a tensor by copying the whole tensor and writing to the copy. This pass
// redirects those writes to the original buffer, if that is a temporary, or an input that the graph
// overwrites anyway. The copy remains only if a later step needs the old values, and that step then
// reads them from the copy.
void update_in_place(LoopProgram& program);

}  // namespace graphopt
