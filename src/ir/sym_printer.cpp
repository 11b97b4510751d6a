#include <array>
#include <cmath>

#include "graphopt/sym.h"
#include "support/format.h"

namespace graphopt {
namespace {

std::string operand(const Sym& value) {
  const Atom* atom = value.atom();
  const bool is_tight = atom != nullptr ? atom->kind != Atom::Kind::FloorDiv
                                        : value.is_constant() && value.constant_term() >= 0;
  return is_tight ? to_string(value) : fmt::format("({})", value);
}

std::string print_atom(const Atom& atom) {
  constexpr std::array kNames = {"", "", "", "min", "max", "floor", "ceil", "trunc", "round"};
  const char* name = kNames[static_cast<size_t>(atom.kind)];
  switch (atom.kind) {
    case Atom::Kind::Symbol:
      return atom.name;
    case Atom::Kind::Variable:
      return fmt::format("i{}", atom.id);
    case Atom::Kind::FloorDiv:
      return operand(atom.lhs) + "//" + operand(atom.rhs);
    case Atom::Kind::Min:
    case Atom::Kind::Max:
      return fmt::format("{}({}, {})", name, atom.lhs, atom.rhs);
    default:
      return fmt::format("{}({})", name, atom.real);
  }
}

std::optional<std::string> print_as_remainder(const Sym& value) {
  for (const Term& term : value.terms()) {
    const AtomRef& atom = term.factors.back();
    if (atom->kind == Atom::Kind::FloorDiv && value + atom->rhs * Sym(atom) == atom->lhs) {
      return operand(atom->lhs) + " % " + operand(atom->rhs);
    }
  }
  return std::nullopt;
}

uint64_t magnitude(int64_t value) { return value < 0 ? -static_cast<uint64_t>(value) : value; }

}  // namespace

std::string to_string(const Sym& value) {
  if (value.is_constant()) return std::to_string(value.constant_term());
  if (auto remainder = print_as_remainder(value)) return *std::move(remainder);
  std::string text;
  for (const Term& term : value.terms()) {
    const bool leads_with_minus = text.empty() && term.coefficient < 0;
    if (leads_with_minus) text += "-";
    if (!text.empty() && !leads_with_minus) text += term.coefficient < 0 ? " - " : " + ";
    std::vector<std::string> parts;
    if (magnitude(term.coefficient) != 1)
      parts.push_back(std::to_string(magnitude(term.coefficient)));
    const bool is_alone = parts.empty() && term.factors.size() == 1 && !leads_with_minus;
    for (const AtomRef& factor : term.factors) {
      const bool needs_brackets = factor->kind == Atom::Kind::FloorDiv && !is_alone;
      parts.push_back(needs_brackets ? "(" + print_atom(*factor) + ")" : print_atom(*factor));
    }
    text += fmt::format("{}", fmt::join(parts, "*"));
  }
  const int64_t constant = value.constant_term();
  if (constant != 0) text += fmt::format(" {} {}", constant < 0 ? '-' : '+', magnitude(constant));
  return text;
}

std::string to_string(const Real& value) {
  constexpr std::array kNames = {"", "", "+", "-", "*", "/", "**", "min", "max", "sqrt"};
  const char* name = kNames[static_cast<size_t>(value.kind())];
  if (value.is_constant()) {
    if (std::isnan(value.example())) return "nan";
    const std::string text = fmt::format("{}", value.example());
    return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
  }
  if (value.kind() == Real::Kind::Integer) return fmt::format("float({})", value.integer());
  if (value.kind() > Real::Kind::Power) {
    return fmt::format("{}({})", name, fmt::join(value.operands(), ", "));
  }
  const auto side = [](const Real& x) {
    const bool is_tight = x.is_constant()
                              ? !std::signbit(x.example())
                              : x.kind() == Real::Kind::Integer || x.kind() > Real::Kind::Power;
    return is_tight ? to_string(x) : fmt::format("({})", x);
  };
  return fmt::format("{} {} {}", side(value.operands()[0]), name, side(value.operands()[1]));
}

std::string to_string(const Condition& condition) {
  constexpr std::array kNames = {" == ", " != ", " < ", " <= ", " and ", " or "};
  const char* name = kNames[static_cast<size_t>(condition.kind)];
  if (condition.kind < Condition::Kind::And) {
    return to_string(condition.lhs) + name + to_string(condition.rhs);
  }
  if (condition.parts.empty()) return condition.kind == Condition::Kind::And ? "True" : "False";
  std::vector<std::string> parts;
  for (const Condition& part : condition.parts) {
    parts.push_back(part.parts.empty() ? to_string(part) : fmt::format("({})", part));
  }
  return fmt::format("{}", fmt::join(parts, name));
}

}  // namespace graphopt
