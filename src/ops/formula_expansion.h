#pragma once

#include <vector>

#include "graphopt/builder.h"
#include "loops/expr.h"

namespace graphopt::ops {

// Computes a formula with one ATen op for each primitive; a load of buffer i reads operands[i].
// Null if a primitive has no such op.
Value* build_formula(Builder& builder, const Expr& formula, const std::vector<Value*>& operands);

}  // namespace graphopt::ops
