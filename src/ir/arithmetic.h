// Python's arithmetic on symbolic numbers, by the operation's name. The size expressions of a graph
// file, those of a rule, and those of PyTorch's own files all get their meaning here.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "graphopt/sym.h"

namespace graphopt {

using Expression = std::variant<Sym, Real, Condition>;

// An integer's power is written out as a product. Beyond this, any base above 1 overflows 64 bits.
inline constexpr int64_t kHighestPower = 64;

// `name` is as in Python's operator and math modules, such as "floordiv" or "sqrt"; or "int",
// "float", "bool", "min" or "max". Nothing if the result cannot be expressed. "pow" of integers
// gives a Real unless the exponent is a constant from 0 to kHighestPower.
std::optional<Expression> compute(std::string_view name, std::span<const Expression> operands);
inline std::optional<Expression> compute(std::string_view name,
                                         std::initializer_list<Expression> operands) {
  return compute(name, std::span(operands));
}

inline Condition constant_truth(bool value) { return value ? Condition() : !Condition(); }

}  // namespace graphopt
