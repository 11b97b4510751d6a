// Python's arithmetic on sizes, which PyTorch's files spell in four ways: as sympy functions, as
// TorchScript's operators, as ops on 0-dim tensors, and as methods of a SymNode.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "graphopt/arg.h"
#include "ir/expression_parser.h"

namespace graphopt::readers {

using Number = Expression;

// `name` is as in Python's operator and math modules, such as "floordiv" or "sqrt"; or "int",
// "float", "bool", "min" or "max". Nothing if the result cannot be expressed.
std::optional<Number> compute(std::string_view name, std::span<const Number> operands);
inline std::optional<Number> compute(std::string_view name, std::initializer_list<Number> list) {
  return compute(name, std::span(list));
}

inline Condition constant_truth(bool value) { return value ? Condition() : !Condition(); }

// Nothing unless it is a real number, an integer or a bool.
std::optional<Number> to_number(const Arg& arg);
// Nothing for a condition that may go either way.
std::optional<Arg> to_arg(const Number& number);

}  // namespace graphopt::readers
