// torch.distributed's functional collectives, and the op that waits for them.
#pragma once

#include "graphopt/op.h"

namespace graphopt::ops {

// Completes an op that has a collective's schema.
void define_collective(Op& op);

}  // namespace graphopt::ops
