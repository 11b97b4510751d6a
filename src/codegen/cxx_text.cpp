#include "codegen/cxx_text.h"

#include <array>
#include <cmath>
#include <limits>

#include "support/format.h"

namespace graphopt {
namespace {

std::string cxx_atom(const Atom& atom, const AtomNamer& name) {
  constexpr std::array kFunctions = {"",      "",     "floor_quotient", "lesser",   "greater",
                                     "floor", "ceil", "trunc",          "nearbyint"};
  if (auto named = name(atom)) return *std::move(named);
  const char* function = kFunctions[static_cast<size_t>(atom.kind)];
  if (atom.kind >= Atom::Kind::Floor)
    return fmt::format("i64(__builtin_{}({}))", function, cxx(atom.real, name));
  invariant(atom.kind >= Atom::Kind::FloorDiv, "that every symbol has a value");
  if (atom.kind == Atom::Kind::FloorDiv && always(less_equal(0, atom.lhs) && less(0, atom.rhs)))
    function = "quotient";
  return fmt::format("{}({}, {})", function, cxx(atom.lhs, name), cxx(atom.rhs, name));
}

}  // namespace

std::string cxx_integer(int64_t value) {
  return value == std::numeric_limits<int64_t>::min() ? "(-9223372036854775807 - 1)"
                                                      : std::to_string(value);
}

std::string cxx_double(double value) {
  if (std::isnan(value)) return "__builtin_nan(\"\")";
  if (std::isinf(value)) return value > 0 ? "__builtin_inf()" : "-__builtin_inf()";
  return to_string(Real(value));
}

std::string cxx(const Sym& value, const AtomNamer& name) {
  std::vector<std::string> terms;
  for (const Term& term : value.terms()) {
    std::vector<std::string> factors;
    if (term.coefficient != 1) factors.push_back(cxx_integer(term.coefficient));
    for (const AtomRef& factor : term.factors) factors.push_back(cxx_atom(*factor, name));
    terms.push_back(fmt::format("{}", fmt::join(factors, " * ")));
  }
  if (value.constant_term() != 0 || terms.empty())
    terms.push_back(cxx_integer(value.constant_term()));
  return fmt::format("{}", fmt::join(terms, " + "));
}

std::string cxx(const Real& value, const AtomNamer& name) {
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
  if (value.kind() == Real::Kind::Integer)
    return fmt::format("double({})", cxx(value.integer(), name));
  return fmt::format(fmt::runtime(kForms[static_cast<size_t>(value.kind())]),
                     cxx(value.operands().front(), name), cxx(value.operands().back(), name));
}

std::string cxx(const Condition& condition, const AtomNamer& name) {
  constexpr std::array kOperators = {" == ", " != ", " < ", " <= ", " && ", " || "};
  const char* op = kOperators[static_cast<size_t>(condition.kind)];
  if (condition.kind < Condition::Kind::And)
    return cxx(condition.lhs, name) + op + cxx(condition.rhs, name);
  if (condition.parts.empty()) return condition.kind == Condition::Kind::And ? "true" : "false";
  std::vector<std::string> parts;
  for (const Condition& part : condition.parts) parts.push_back(cxx(part, name));
  return fmt::format("({})", fmt::join(parts, op));
}

}  // namespace graphopt
