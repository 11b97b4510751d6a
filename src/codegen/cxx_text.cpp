#include "codegen/cxx_text.h"

#include <array>
#include <cmath>
#include <limits>

#include "support/format.h"

namespace graphopt {

std::string cxx_integer(int64_t value) {
  return value == std::numeric_limits<int64_t>::min() ? "(-9223372036854775807 - 1)"
                                                      : std::to_string(value);
}

std::string cxx_double(double value) {
  if (std::isnan(value)) return "__builtin_nan(\"\")";
  if (std::isinf(value)) return value > 0 ? "__builtin_inf()" : "-__builtin_inf()";
  return to_string(Real(value));
}

std::string cxx(const Real& value, const IntegerSpeller& spell) {
  constexpr std::array kForms = {"",
                                 "",
                                 "({} + {})",
                                 "({} - {})",
                                 "({} * {})",
                                 "({} / {})",
                                 "__builtin_pow({}, {})",
                                 "__builtin_fmin({}, {})",
                                 "__builtin_fmax({}, {})",
                                 "__builtin_sqrt({})"};
  if (value.is_constant()) return cxx_double(value.example());
  if (value.kind() == Real::Kind::Integer) return fmt::format("double({})", spell(value.integer()));
  return fmt::format(fmt::runtime(kForms[static_cast<size_t>(value.kind())]),
                     cxx(value.operands().front(), spell), cxx(value.operands().back(), spell));
}

std::string cxx(const Condition& condition, const IntegerSpeller& spell) {
  constexpr std::array kOperators = {" == ", " != ", " < ", " <= ", " && ", " || "};
  const char* op = kOperators[static_cast<size_t>(condition.kind)];
  if (condition.kind < Condition::Kind::And) {
    const std::string left = spell(condition.lhs);
    return left + op + spell(condition.rhs);
  }
  if (condition.parts.empty()) return condition.kind == Condition::Kind::And ? "true" : "false";
  std::vector<std::string> parts;
  for (const Condition& part : condition.parts) parts.push_back(cxx(part, spell));
  return fmt::format("({})", fmt::join(parts, op));
}

}  // namespace graphopt
