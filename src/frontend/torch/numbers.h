// The numbers that a model computes from sizes. PyTorch's files spell that arithmetic as sympy
// functions, TorchScript's operators, ops on 0-dim tensors or methods of a SymNode, and the readers
// map each spelling onto ir/arithmetic.h.
#pragma once

#include <optional>

#include "graphopt/arg.h"
#include "ir/arithmetic.h"
#include "ir/expression_parser.h"

namespace graphopt::readers {

using Number = Expression;

// Nothing unless it is a real number, an integer or a bool.
std::optional<Number> to_number(const Arg& arg);
// Nothing for a condition that may go either way.
std::optional<Arg> to_arg(const Number& number);

}  // namespace graphopt::readers
