// Floor division of polynomials. Its simplifications are what makes a reshape's indices vanish.
#include <algorithm>
#include <iterator>
#include <numeric>

#include "graphopt/sym.h"
#include "ir/checked.h"
#include "ir/interval.h"
#include "ir/sym_growth.h"
#include "support/format.h"

namespace graphopt {
namespace {

bool atom_before(const AtomRef& a, const AtomRef& b) { return *a < *b; }

int64_t checked_quotient(int64_t a, int64_t b) { return checked<&Checked::divide>(a, b); }

Term leading_term(const Sym& value) {
  return value.is_constant() ? Term{value.constant_term(), {}} : value.terms().front();
}

std::optional<Term> exact_quotient(const Term& a, const Term& b) {
  if ((b.coefficient != -1 && a.coefficient % b.coefficient != 0) ||
      !std::ranges::includes(a.factors, b.factors, atom_before)) {
    return std::nullopt;
  }
  Term quotient{checked_quotient(a.coefficient, b.coefficient), {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors),
                              atom_before);
  return quotient;
}

struct Division {
  Sym quotient;
  Sym remainder;
};

// Any split with a == b*quotient + remainder is sound. This one takes every multiple that shows.
Division divide(const Sym& a, const Sym& b) {
  const Term divisor = leading_term(b);
  Division result{0, a};
  if (b.is_constant()) {
    result.quotient = checked_quotient(a.constant_term(), divisor.coefficient);
    result.remainder = a - result.quotient * b;
  }
  for (;;) {
    std::vector<Term> multiples;
    for (const Term& term : result.remainder.terms()) {
      if (auto quotient = exact_quotient(term, divisor)) multiples.push_back(*std::move(quotient));
    }
    if (multiples.empty()) return result;
    const Sym step(0, std::move(multiples));
    result = {result.quotient + step, result.remainder - step * b};
  }
}

bool is_digit(const Sym& value, const Sym& base) {
  return always(less_equal(0, value)) && always(less(value, base));
}

Sym common_factor(const Term& a, const Term& b) {
  Term common{std::gcd(a.coefficient, b.coefficient), {}};
  std::ranges::set_intersection(a.factors, b.factors, std::back_inserter(common.factors),
                                atom_before);
  return {0, {std::move(common)}};
}

// (g*x + r) // (g*y) is x // y when 0 <= r < g.
std::optional<Sym> cancel_factor(const Sym& a, const Sym& b) {
  for (const Term& term : a.terms()) {
    const Sym factor = common_factor(term, leading_term(b));
    if (factor == 1) continue;
    const Division top = divide(a, factor);
    const Division bottom = divide(b, factor);
    if (bottom.remainder == 0 && is_digit(top.remainder, factor)) {
      return floordiv(top.quotient, bottom.quotient);
    }
  }
  return std::nullopt;
}

// (x//d + k) // b is (x + k*d) // (d*b) when both divisors are positive.
std::optional<Sym> merge_divisions(const Sym& a, const Sym& b) {
  const Sym head = a - a.constant_term();
  const Atom* inner = head.atom();
  if (inner == nullptr || inner->kind != Atom::Kind::FloorDiv || !always(less(0, inner->rhs))) {
    return std::nullopt;
  }
  // A long chain of halvings would otherwise end in a divisor that overflows.
  constexpr int64_t kLargestDivisor = int64_t{1} << 40;
  if (saturate(static_cast<__int128>(leading_term(inner->rhs).coefficient) *
               leading_term(b).coefficient) > kLargestDivisor) {
    return std::nullopt;
  }
  return floordiv(inner->lhs + a.constant_term() * inner->rhs, inner->rhs * b);
}

Interval quotient_bounds(Interval a, Interval b) {
  if (b.min <= 0) return a.min >= 0 && b.min == 0 ? Interval{0, a.max} : kUnbounded;
  const auto bound = [](int64_t x, int64_t y) {
    return is_infinite(x) ? x : checked_quotient(x, y);
  };
  return {bound(a.min, a.min < 0 ? b.min : b.max), bound(a.max, a.max < 0 ? b.max : b.min)};
}

Sym quotient_atom(const Sym& a, const Sym& b) {
  return compound({.kind = Atom::Kind::FloorDiv,
                   .lhs = a,
                   .rhs = b,
                   .bounds = quotient_bounds(a.bounds(), b.bounds()),
                   .example = checked_quotient(a.example(), b.example())});
}

}  // namespace

Sym floordiv(const Sym& a, const Sym& b) {
  if (b == 0) fail("the size {} is divided by zero", a);
  if (b == 1) return a;
  if (a.is_constant() && b.is_constant()) {
    return checked_quotient(a.constant_term(), b.constant_term());
  }
  if (b.is_constant() && b.constant_term() < 0) return floordiv(-a, -b);
  // The divisor is not zero where this is evaluated, so a bound of zero is as good as one.
  if (!always(less_equal(0, b))) {
    const Division split = divide(a, b);
    return split.remainder == 0 ? split.quotient : quotient_atom(a, b);
  }
  if (is_digit(a, b)) return 0;
  const auto [quotient, remainder] = divide(a, b);
  if (remainder == 0 || is_digit(remainder, b)) return quotient;
  if (is_digit(remainder + b, b)) return quotient - 1;
  if (is_digit(remainder - b, b)) return quotient + 1;
  if (const auto simpler = cancel_factor(remainder, b)) return quotient + *simpler;
  if (const auto simpler = merge_divisions(remainder, b)) return quotient + *simpler;
  const Sym lighter = tightened(remainder);
  if (b.is_constant()) {
    if (lighter != remainder) return quotient + floordiv(lighter, b);
    if (const auto simpler = divided_inside(remainder, b.constant_term()))
      return quotient + *simpler;
  }
  return quotient + quotient_atom(lighter, b);
}

Sym ceildiv(const Sym& a, const Sym& b) {
  return always(less(0, b)) ? floordiv(a + b - 1, b) : -floordiv(-a, b);
}

Sym mod(const Sym& a, const Sym& b) { return a - b * floordiv(a, b); }

}  // namespace graphopt
