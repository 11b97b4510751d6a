#include <algorithm>
#include <bit>
#include <cmath>

#include "graphopt/sym.h"
#include "ir/interval.h"
#include "ir/sym_growth.h"
#include "support/format.h"

namespace graphopt {
namespace {

double evaluate(Real::Kind kind, const std::vector<Real>& operands) {
  const double a = operands.front().example();
  const double b = operands.back().example();
  switch (kind) {
    case Real::Kind::Add:
      return a + b;
    case Real::Kind::Subtract:
      return a - b;
    case Real::Kind::Multiply:
      return a * b;
    case Real::Kind::Divide:
      return a / b;
    case Real::Kind::Power:
      return std::pow(a, b);
    case Real::Kind::Min:
      return std::min(a, b);
    case Real::Kind::Max:
      return std::max(a, b);
    case Real::Kind::Sqrt:
      return std::sqrt(a);
    default:
      fail<InternalError>("a constant or an integer has no operands");
  }
}

double rounded(Atom::Kind rounding, double value) {
  if (rounding == Atom::Kind::Floor) return std::floor(value);
  if (rounding == Atom::Kind::Ceil) return std::ceil(value);
  return rounding == Atom::Kind::Trunc ? std::trunc(value) : std::nearbyint(value);
}

// The same value as an integer, where doubles compute it exactly for any size that fits in memory.
std::optional<Sym> exact_integer(const Real& value) {
  constexpr double kSmall = 1 << 20;
  if (value.kind() == Real::Kind::Integer) return value.integer();
  if (value.is_constant()) {
    const double x = value.example();
    if (std::abs(x) < kSmall && x == std::trunc(x)) return static_cast<int64_t>(x);
    return std::nullopt;
  }
  const auto a = exact_integer(value.operands().front());
  const auto b = exact_integer(value.operands().back());
  if (!a || !b) return std::nullopt;
  if (value.kind() == Real::Kind::Add) return *a + *b;
  if (value.kind() == Real::Kind::Subtract) return *a - *b;
  if (value.kind() == Real::Kind::Multiply) return *a * *b;
  return std::nullopt;
}

bool is_nonnegative(const Real& value) {
  if (value.is_constant()) return value.example() >= 0;
  if (value.kind() == Real::Kind::Integer) return value.integer().bounds().min >= 0;
  return value.kind() != Real::Kind::Subtract &&
         std::ranges::all_of(value.operands(), is_nonnegative);
}

}  // namespace

Real::Real(const Sym& integer) : value_(static_cast<double>(integer.example())) {
  if (integer.is_constant()) return;
  kind_ = Kind::Integer;
  integer_ = integer;
}

Real::Real(Kind kind, std::vector<Real> operands) : value_(evaluate(kind, operands)) {
  if (std::ranges::all_of(operands, &Real::is_constant)) return;
  kind_ = kind;
  operands_ = std::move(operands);
}

void Real::visit(const std::function<void(const Atom&)>& visitor) const {
  integer_.visit(visitor);
  for (const Real& operand : operands_) operand.visit(visitor);
}

Real Real::substitute(const Sym::Substitution& replacement) const {
  if (is_constant()) return *this;
  if (kind_ == Kind::Integer) return Real(integer_.substitute(replacement));
  std::vector<Real> operands = operands_;
  for (Real& operand : operands) operand = operand.substitute(replacement);
  return {kind_, std::move(operands)};
}

std::strong_ordering operator<=>(const Real& a, const Real& b) {
  if (const auto order = a.kind_ <=> b.kind_; order != 0) return order;
  if (a.is_constant())
    return std::bit_cast<uint64_t>(a.value_) <=> std::bit_cast<uint64_t>(b.value_);
  if (a.kind_ == Real::Kind::Integer) return a.integer_ <=> b.integer_;
  return std::lexicographical_compare_three_way(a.operands_.begin(), a.operands_.end(),
                                                b.operands_.begin(), b.operands_.end());
}

Real operator+(const Real& a, const Real& b) { return {Real::Kind::Add, {a, b}}; }
Real operator-(const Real& a, const Real& b) { return {Real::Kind::Subtract, {a, b}}; }
Real operator*(const Real& a, const Real& b) { return {Real::Kind::Multiply, {a, b}}; }
Real operator/(const Real& a, const Real& b) { return {Real::Kind::Divide, {a, b}}; }

Sym to_integer(Atom::Kind rounding, const Real& value) {
  const double example = rounded(rounding, value.example());
  if (!(std::abs(example) < 0x1p63)) fail("{} does not fit in an integer", value);
  if (value.is_constant()) return static_cast<int64_t>(example);
  if (auto integer = exact_integer(value)) return *std::move(integer);
  return compound({.kind = rounding,
                   .real = value,
                   .bounds = is_nonnegative(value) ? Interval{.min = 0} : kUnbounded,
                   .example = static_cast<int64_t>(example)});
}

}  // namespace graphopt
