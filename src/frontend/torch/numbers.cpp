#include "frontend/torch/numbers.h"

#include <cmath>
#include <map>

namespace graphopt::readers {
namespace {

using Result = std::optional<Number>;

std::optional<Sym> as_integer(const Number& number) {
  const std::optional<Arg> arg = to_arg(number);
  if (!arg || arg->is<Real>()) return std::nullopt;
  return arg->is<bool>() ? Sym(arg->as<bool>() ? 1 : 0) : arg->as<Sym>();
}

std::optional<Real> as_real(const Number& number) {
  const std::optional<Arg> arg = to_arg(number);
  return arg ? std::optional(arg->to_real()) : std::nullopt;
}

Result of_integers(std::string_view name, const Sym& a, const Sym& b) {
  constexpr int64_t kHighestPower = 64;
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
    return product(Shape(b.example(), a));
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

Result unary(std::string_view name, const Number& x) {
  static const std::map<std::string_view, Atom::Kind> roundings = {{"floor", Atom::Kind::Floor},
                                                                   {"ceil", Atom::Kind::Ceil},
                                                                   {"trunc", Atom::Kind::Trunc},
                                                                   {"int", Atom::Kind::Trunc},
                                                                   {"round", Atom::Kind::Round}};
  const auto* condition = std::get_if<Condition>(&x);
  if (name == "bool") return condition != nullptr ? x : compute("ne", {x, Sym(0)});
  if (name == "not") return condition != nullptr ? !*condition : compute("eq", {x, Sym(0)});
  if (name == "neg") return compute("mul", {x, Sym(-1)});
  const std::optional<Real> real = as_real(x);
  if (!real) return std::nullopt;
  if (name == "abs") return compute("max", {x, unary("neg", x).value()});
  if (name == "float") return *real;
  if (name == "sqrt") return Real(Real::Kind::Sqrt, {*real});
  if (!roundings.contains(name) || !std::isfinite(real->example())) return std::nullopt;
  return as_integer(x).value_or(to_integer(roundings.at(name), *real));
}

Result binary(std::string_view name, const Number& a, const Number& b) {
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

std::optional<Number> compute(std::string_view name, std::span<const Number> operands) {
  if (operands.empty()) return std::nullopt;
  if (operands.size() == 1 && name != "min" && name != "max") return unary(name, operands[0]);
  Result result = operands[0];
  for (const Number& next : operands.subspan(1)) {
    if (result) result = binary(name, *result, next);
  }
  return result;
}

std::optional<Number> to_number(const Arg& arg) {
  if (arg.is<bool>()) return constant_truth(arg.as<bool>());
  if (arg.is<Sym>()) return arg.as<Sym>();
  return arg.is<Real>() ? Result(arg.as<Real>()) : std::nullopt;
}

std::optional<Arg> to_arg(const Number& number) {
  if (const auto* integer = std::get_if<Sym>(&number)) return *integer;
  if (const auto* real = std::get_if<Real>(&number)) return *real;
  const Truth truth = prove(std::get<Condition>(number));
  return truth == Truth::Unknown ? std::nullopt : std::optional<Arg>(truth == Truth::Yes);
}

}  // namespace graphopt::readers
