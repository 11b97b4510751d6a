#include "codegen/formula_writer.h"

#include <array>

#include "codegen/cxx_text.h"
#include "support/format.h"

namespace graphopt {

std::string FormulaWriter::integer(const Sym& value) {
  if (value.is_constant()) return cxx_integer(value.constant_term());
  const Atom* atom = value.atom();
  if (atom != nullptr && atom->kind == Atom::Kind::Symbol) return symbol_(*atom);
  if (const auto known = names_.find(value); known != names_.end()) return known->second;
  const std::string text = atom != nullptr ? compound(*atom) : polynomial(value);
  const std::string& name = names_.emplace(value, fmt::format("n{}", names_.size())).first->second;
  statement(fmt::format("const i64 {} = {};", name, text));
  return name;
}

std::string FormulaWriter::real(const Real& value) {
  return cxx(value, [this](const Sym& part) { return integer(part); });
}

std::string FormulaWriter::condition(const Condition& value) {
  return cxx(value, [this](const Sym& side) { return integer(side); });
}

std::string FormulaWriter::compound(const Atom& atom) {
  constexpr std::array kFunctions = {"",      "",     "exact.divide", "lesser",   "greater",
                                     "floor", "ceil", "trunc",        "nearbyint"};
  invariant(atom.kind >= Atom::Kind::FloorDiv, "that a size has no loop variable");
  const char* function = kFunctions[static_cast<size_t>(atom.kind)];
  if (atom.kind >= Atom::Kind::Floor)
    return fmt::format("exact.integer(__builtin_{}({}))", function, real(atom.real));
  const std::string left = integer(atom.lhs);
  return fmt::format("{}({}, {})", function, left, integer(atom.rhs));
}

std::string FormulaWriter::polynomial(const Sym& value) {
  std::string sum = value.constant_term() != 0 ? cxx_integer(value.constant_term()) : "";
  const auto combine = [](std::string& total, const char* operation, const std::string& next) {
    total = total.empty() ? next : fmt::format("exact.{}({}, {})", operation, total, next);
  };
  for (const Term& term : value.terms()) {
    std::string product = term.coefficient != 1 ? cxx_integer(term.coefficient) : "";
    for (const AtomRef& factor : term.factors) combine(product, "multiply", integer(Sym(factor)));
    combine(sum, "add", product);
  }
  return sum;
}

}  // namespace graphopt
