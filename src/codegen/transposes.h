// Operands that lie across a kernel's rows. A back end transposes a piece of each at a time, so
// that every cache line is read once.
#pragma once

#include "codegen/kernel.h"

namespace graphopt {

// How far the load moves along the last axis, if it is such an operand and contiguous along `axis`.
std::optional<Sym> stride_across(const Kernel& kernel, const ExprNode& load, size_t axis);

// Makes an axis along which such an operand is contiguous the last of those that count rows.
// Returns whether there is one.
bool turn_towards_transposes(Kernel& kernel);

}  // namespace graphopt
