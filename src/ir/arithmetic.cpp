#include "ir/arithmetic.h"

#include <cmath>
#include <map>
#include <vector>

namespace graphopt {
namespace {

using Result = std::optional<Expression>;

// A condition counts as 0 or 1 if it is decided.
std::optional<Sym> as_integer(const Expression& number) {
  if (const auto* integer = std::get_if<Sym>(&number)) return *integer;
  const auto* condition = std::get_if<Condition>(&number);
  const Truth truth = condition != nullptr ? prove(*condition) : Truth::Unknown;
  if (truth == Truth::Unknown) return std::nullopt;
  return Sym(truth == Truth::Yes ? 1 : 0);
}

std::optional<Real> as_real(const Expression& number) {
  if (const auto* real = std::get_if<Real>(&number)) return *real;
  const std::optional<Sym> integer = as_integer(number);
  return integer ? std::optional(Real(*integer)) : std::nullopt;
}

Result of_integers(std::string_view name, const Sym& a, const Sym& b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "floordiv") return floordiv(a, b);
  if (name == "mod") return mod(a, b);
  if (name == "min") return min(a, b);
  if (name == "max") return max(a, b);
  if (name == "eq") return equal(a, b);
  if (name == "ne") return not_equal(a, b);
  if (name == "lt") return less(a, b);
  if (name == "le") return less_equal(a, b);
  if (name == "gt") return less(b, a);
  if (name == "ge") return less_equal(b, a);
  if (name == "pow" && b.is_constant() && b.example() >= 0 && b.example() <= kHighestPower)
    return product(std::vector<Sym>(b.example(), a));
  return std::nullopt;
}

Result of_reals(std::string_view name, const Real& a, const Real& b) {
  using Kind = Real::Kind;
  static const std::map<std::string_view, Kind> kinds = {
      {"add", Kind::Add},        {"sub", Kind::Subtract}, {"mul", Kind::Multiply},
      {"truediv", Kind::Divide}, {"pow", Kind::Power},    {"min", Kind::Min},
      {"max", Kind::Max}};
  if (kinds.contains(name)) return Real(kinds.at(name), {a, b});
  if (!a.is_constant() || !b.is_constant()) return std::nullopt;
  const double x = a.example();
  const double y = b.example();
  const std::map<std::string_view, bool> truths = {{"eq", x == y}, {"ne", x != y}, {"lt", x < y},
                                                   {"le", x <= y}, {"gt", x > y},  {"ge", x >= y}};
  return truths.contains(name) ? Result(constant_truth(truths.at(name))) : std::nullopt;
}

Result unary(std::string_view name, const Expression& x) {
  static const std::map<std::string_view, Atom::Kind> roundings = {{"floor", Atom::Kind::Floor},
                                                                   {"ceil", Atom::Kind::Ceil},
                                                                   {"trunc", Atom::Kind::Trunc},
                                                                   {"int", Atom::Kind::Trunc},
                                                                   {"round", Atom::Kind::Round}};
  const auto* condition = std::get_if<Condition>(&x);
  if (name == "bool") return condition != nullptr ? x : compute("ne", {x, Sym(0)});
  if (name == "not") return condition != nullptr ? !*condition : compute("eq", {x, Sym(0)});
  if (name == "neg") return compute("mul", {Sym(-1), x});
  const std::optional<Real> real = as_real(x);
  if (!real) return std::nullopt;
  if (name == "abs") return compute("max", {x, unary("neg", x).value()});
  if (name == "float") return *real;
  if (name == "sqrt") return Real(Real::Kind::Sqrt, {*real});
  if (!roundings.contains(name) || !std::isfinite(real->example())) return std::nullopt;
  return as_integer(x).value_or(to_integer(roundings.at(name), *real));
}

Result binary(std::string_view name, const Expression& a, const Expression& b) {
  const auto* p = std::get_if<Condition>(&a);
  const auto* q = std::get_if<Condition>(&b);
  if (p != nullptr && q != nullptr && name == "and") return *p && *q;
  if (p != nullptr && q != nullptr && name == "or") return *p || *q;
  if (const auto x = as_integer(a), y = as_integer(b); x && y) {
    if (Result exact = of_integers(name, *x, *y)) return exact;
  }
  const auto x = as_real(a);
  const auto y = as_real(b);
  return x && y ? of_reals(name, *x, *y) : std::nullopt;
}

}  // namespace

std::optional<Expression> compute(std::string_view name, std::span<const Expression> operands) {
  if (operands.empty()) return std::nullopt;
  if (operands.size() == 1 && name != "min" && name != "max") return unary(name, operands[0]);
  Result result = operands[0];
  for (const Expression& next : operands.subspan(1)) {
    if (result) result = binary(name, *result, next);
  }
  return result;
}

}  // namespace graphopt
