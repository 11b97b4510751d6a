// torch.distributed's functional collectives, and the op that waits for them.
#pragma once

#include "graphopt/graph.h"

namespace graphopt::ops {

// Completes an op that has a collective's schema.
void define_collective(Op& op);

bool is_wait(const Node& node);
// Whether it is a collective whose result only its wait_tensor reads, so that it can return early.
bool runs_until_waited_for(const Node& node);
// Whether it is that wait_tensor.
bool finishes_collective(const Node& node);

}  // namespace graphopt::ops
