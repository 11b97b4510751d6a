// Minima and maxima, and the search for a lighter spelling of a size.
#include "ir/sym_growth.h"

#include <algorithm>

#include "support/format.h"

namespace graphopt {
namespace {

using Kind = Atom::Kind;

// Every walk over a size takes time in proportion to its weight, and recurses no deeper.
constexpr int kHeaviestSize = 4096;
// The search is cubic in the terms. Long sums, such as a wide concatenation's, gain nothing by it.
constexpr size_t kMostSearchedTerms = 16;

bool is_extremum(Kind kind) { return kind == Kind::Min || kind == Kind::Max; }
Kind opposite(Kind kind) { return kind == Kind::Min ? Kind::Max : Kind::Min; }

template <class Predicate>
int count_atoms(const Sym& value, const Predicate& is_counted) {
  int count = 0;
  value.visit([&](const Atom& atom) { count += is_counted(atom.kind) ? 1 : 0; });
  return count;
}

bool is_index(const Sym& value) {
  return count_atoms(value, [](Kind kind) { return kind == Kind::Variable; }) > 0;
}

// A value as rest + scale*atom.
struct Summand {
  Sym rest;
  int64_t scale;
  AtomRef atom;

  [[nodiscard]] Sym with(const Sym& in_its_place) const { return rest + scale * in_its_place; }
  // What the whole is of with(lhs) and with(rhs), if the atom is a minimum or a maximum.
  [[nodiscard]] Kind extremum() const { return scale > 0 ? atom->kind : opposite(atom->kind); }
};

// One for each quotient, minimum and maximum that is a term of a size.
std::vector<Summand> summands(const Sym& size) {
  std::vector<Summand> found;
  if (size.terms().size() > kMostSearchedTerms) return found;
  for (const Term& term : size.terms()) {
    const AtomRef& atom = term.factors.front();
    if (term.factors.size() > 1 || (!is_extremum(atom->kind) && atom->kind != Kind::FloorDiv))
      continue;
    if (found.empty() && is_index(size)) break;
    found.push_back({size - term.coefficient * Sym(atom), term.coefficient, atom});
  }
  return found;
}

bool always_yields(Kind kind, const Sym& loser, const Sym& winner) {
  return always(kind == Kind::Min ? less_equal(winner, loser) : less_equal(loser, winner));
}

// Of operands of which neither always wins.
Sym undecided_extremum(Kind kind, const Sym& a, const Sym& b);

Sym plain_extremum(Kind kind, const Sym& a, const Sym& b) {
  if (always_yields(kind, b, a)) return a;
  if (always_yields(kind, a, b)) return b;
  return undecided_extremum(kind, a, b);
}

// Whether v lies at least as far beyond `other` as u does, wherever u lies beyond it. "Beyond" is
// above for a maximum. It is enough that v's distance is at least a multiple of u's.
bool outruns(Kind kind, const Sym& v, const Sym& u, const Sym& other) {
  const Sym near = u - other;
  const Sym far = v - other;
  if (near.is_constant() || far.is_constant()) return false;
  const Sym ratio = floordiv(far.terms()[0].coefficient, near.terms()[0].coefficient);
  return ratio.constant_term() >= 1 && always_yields(kind, ratio * near, far);
}

// max(max(u, v), other) and max(min(u, v), other) are max(u, other) if v never decides them.
std::optional<Sym> flattened(Kind kind, const Sym& nested, const Sym& other) {
  for (const Summand& summand : summands(nested)) {
    if (!is_extremum(summand.atom->kind)) continue;
    const Sym u = summand.with(summand.atom->lhs);
    const Sym v = summand.with(summand.atom->rhs);
    const auto is_idle = [&](const Sym& operand, const Sym& rival) {
      return summand.extremum() == kind ? always_yields(kind, operand, other)
                                        : outruns(kind, operand, rival, other);
    };
    if (is_idle(v, u)) return plain_extremum(kind, u, other);
    if (is_idle(u, v)) return plain_extremum(kind, v, other);
  }
  return std::nullopt;
}

Sym undecided_extremum(Kind kind, const Sym& a, const Sym& b) {
  if (auto flat = flattened(kind, a, b)) return *std::move(flat);
  if (auto flat = flattened(kind, b, a)) return *std::move(flat);
  const auto pick = [&](int64_t x, int64_t y) {
    return kind == Kind::Min ? std::min(x, y) : std::max(x, y);
  };
  return compound(
      {.kind = kind,
       .lhs = std::min(a, b),
       .rhs = std::max(a, b),
       .bounds = {pick(a.bounds().min, b.bounds().min), pick(a.bounds().max, b.bounds().max)},
       .example = pick(a.example(), b.example())});
}

// The atom as one operand and a distance from it, which may cancel other terms; or the rest moved
// into both operands.
Shape respellings_of_extremum(const Summand& summand, int limit) {
  const Sym& p = summand.atom->lhs;
  const Sym& q = summand.atom->rhs;
  const Sym p_above = plain_extremum(Kind::Max, p - q, 0);
  const Sym q_above = plain_extremum(Kind::Max, q - p, 0);
  Shape found = summand.atom->kind == Kind::Max
                    ? Shape{summand.with(q + p_above), summand.with(p + q_above)}
                    : Shape{summand.with(p - p_above), summand.with(q - q_above)};
  if (weight(summand.with(p)) + weight(summand.with(q)) < limit)
    found.push_back(plain_extremum(summand.extremum(), summand.with(p), summand.with(q)));
  return found;
}

// The rest moved into the dividend; or one half as the whole less the other half.
Shape respellings_of_quotient(const Summand& summand, int limit) {
  const Sym& dividend = summand.atom->lhs;
  const Sym& divisor = summand.atom->rhs;
  Shape found;
  if (!divisor.is_constant() || divisor.constant_term() <= 0) return found;
  if (summand.scale == 1 || summand.scale == -1) {
    const Sym whole =
        divisor * summand.rest + (summand.scale == 1 ? dividend : divisor - 1 - dividend);
    if (weight(whole) + 1 < limit) found.push_back(floordiv(whole, divisor));
  }
  if (const int64_t half = divisor.constant_term() / 2; 2 * half == divisor)
    found.push_back(summand.with(floordiv(dividend, half) - floordiv(dividend + half, divisor)));
  return found;
}

std::optional<Sym> lighter(const Sym& size) try {
  if (size.terms().size() < 2) return std::nullopt;
  for (const Summand& summand : summands(size)) {
    const int limit = weight(size);
    for (const Sym& other : is_extremum(summand.atom->kind)
                                ? respellings_of_extremum(summand, limit)
                                : respellings_of_quotient(summand, limit)) {
      if (weight(other) < limit) return other;
    }
  }
  return std::nullopt;
} catch (const InputError&) {  // A spelling that overflows is not a better one.
  return std::nullopt;
}

Sym extremum(Kind kind, const Sym& a, const Sym& b) {
  // A single slice keeps its length as n - min(n, 1), which cancels when the pieces are joined.
  const auto settled = [](const Sym& winner) {
    return count_atoms(winner, is_extremum) > 1 ? tightened(winner) : winner;
  };
  if (always_yields(kind, b, a)) return settled(a);
  if (always_yields(kind, a, b)) return settled(b);
  const Sym x = tightened(a);
  const Sym y = tightened(b);
  return x == a && y == b ? undecided_extremum(kind, a, b) : plain_extremum(kind, x, y);
}

}  // namespace

int weight(const Sym& value) {
  return count_atoms(value, [](Kind) { return true; });
}

Sym tightened(Sym size) {
  while (auto better = lighter(size)) size = *std::move(better);
  return size;
}

std::optional<Sym> divided_inside(const Sym& size, int64_t divisor) {
  if (size.terms().size() != 1) return std::nullopt;
  for (const Summand& summand : summands(size)) {
    if (!is_extremum(summand.atom->kind)) continue;
    const Sym u = floordiv(summand.with(summand.atom->lhs), divisor);
    const Sym v = floordiv(summand.with(summand.atom->rhs), divisor);
    Sym quotient = plain_extremum(summand.extremum(), u, v);
    if (weight(quotient) <= weight(size)) return quotient;
  }
  return std::nullopt;
}

Sym compound(Atom atom) {
  Sym value(std::make_shared<Atom>(std::move(atom)));
  if (weight(value) > kHeaviestSize && !is_index(value)) {
    fail<UnsupportedError>(
        "a size has grown to a formula of more than {} parts\n  help: give the dim from which it "
        "is computed a fixed size",
        kHeaviestSize);
  }
  return value;
}

Sym min(const Sym& a, const Sym& b) { return extremum(Kind::Min, a, b); }
Sym max(const Sym& a, const Sym& b) { return extremum(Kind::Max, a, b); }

}  // namespace graphopt
