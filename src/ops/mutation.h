#pragma once

#include "loops/lowering.h"

namespace graphopt::ops {

// Gives each new value of an op that writes to its arguments memory that holds the old one. Where a
// value only goes back into the tensor that its argument is a view of, it is that view of a copy of
// the tensor, so that views which overlap still do.
std::vector<Strided> place_written_operands(Lowering& lowering, const Node& node);

}  // namespace graphopt::ops
