#pragma once

#include "graphopt/graph.h"

namespace graphopt::ops {

// Makes an ATen call that depends on the default dtype name the graph's, by a dtype argument or by
// casts of its operands. libtorch then gives the same result whatever its process has as default.
void pin_default_dtype(Node& node);

}  // namespace graphopt::ops
