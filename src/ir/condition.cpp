// Conditions, and the prover that answers them.
#include <algorithm>
#include <numeric>

#include "graphopt/error.h"
#include "graphopt/sym.h"
#include "ir/interval.h"
#include "ir/sym_growth.h"

namespace graphopt {
namespace {

using Kind = Condition::Kind;

// Proves value >= 0 by replacing one atom after another with its worst case.
class SignProver {
 public:
  bool nonnegative(const Sym& value) {
    const Interval bounds = value.bounds();
    if (bounds.min >= 0) return true;
    if (bounds.max < 0 || value.example() < 0 || --steps_ < 0) return false;
    const Atom* atom = next_atom(value);
    if (atom == nullptr) return nonnegative_from_minima(value);
    const auto linear = as_linear(value, *atom);
    if (!linear) return false;
    if (nonnegative(linear->slope)) return holds_at_extreme(*linear, *atom, true);
    return nonnegative(-linear->slope) && holds_at_extreme(*linear, *atom, false);
  }

 private:
  // Compound atoms go first and later variables next, since their bounds mention the others.
  static const Atom* next_atom(const Sym& value) {
    const Atom* last = nullptr;
    for (const Term& term : value.terms()) {
      const Atom& atom = *term.factors.back();
      if (atom.kind != Atom::Kind::Symbol && (last == nullptr || *last < atom)) last = &atom;
    }
    return last;
  }

  // Counting each symbol from its minimum shows that s*t - s cannot be negative.
  static bool nonnegative_from_minima(const Sym& value) {
    const Sym shifted = value.substitute([](const Atom& symbol) -> std::optional<Sym> {
      if (is_infinite(symbol.bounds.min)) return std::nullopt;
      const Interval above = symbol.bounds + Interval{-symbol.bounds.min, -symbol.bounds.min};
      return Sym::symbol(symbol.name, above, 0) + symbol.bounds.min;
    });
    return shifted.bounds().min >= 0;
  }

  bool holds_at_extreme(const Linear& value, const Atom& atom, bool lowest) {
    const auto at = [&](const Sym& x) { return nonnegative(value.slope * x + value.rest); };
    if (atom.kind == Atom::Kind::Variable) return at(lowest ? 0 : atom.lhs - 1);
    if (atom.kind == Atom::Kind::Min || atom.kind == Atom::Kind::Max) {
      const bool either_bounds_it = lowest == (atom.kind == Atom::Kind::Max);
      return either_bounds_it ? at(atom.lhs) || at(atom.rhs) : at(atom.lhs) && at(atom.rhs);
    }
    if (atom.kind == Atom::Kind::FloorDiv && nonnegative(atom.rhs)) {
      // d*(x//d) lies in [x - d + 1, x], and an integer v is >= 0 when d*v + d - 1 is.
      const Sym& divisor = atom.rhs;
      const Sym scaled = lowest ? atom.lhs - divisor + 1 : atom.lhs;
      if (nonnegative(value.slope * scaled + divisor * value.rest + divisor - 1)) return true;
    }
    const int64_t bound = lowest ? atom.bounds.min : atom.bounds.max;
    return !is_infinite(bound) && at(bound);
  }

  int steps_ = 64;
};

bool at_most(const Sym& a, const Sym& b, int64_t margin) {
  if (a.is_constant() && b.is_constant()) {
    return static_cast<__int128>(a.constant_term()) + margin <= b.constant_term();
  }
  try {
    return SignProver().nonnegative(b - a - margin);
  } catch (const InputError&) {  // An overflow inside a proof only means that there is no proof.
    return false;
  }
}

// 2*s can never equal 2*t + 1.
bool differ_in_residue(const Sym& a, const Sym& b) {
  int64_t divisor = 0;
  for (const Sym* side : {&a, &b}) {
    for (const Term& term : side->terms()) divisor = std::gcd(divisor, term.coefficient);
  }
  return divisor > 1 &&
         (static_cast<__int128>(a.constant_term()) - b.constant_term()) % divisor != 0;
}

Truth opposite(Truth truth) {
  if (truth == Truth::Unknown) return truth;
  return truth == Truth::Yes ? Truth::No : Truth::Yes;
}

bool are_one_size_spelled_apart(const Sym& a, const Sym& b) try {
  return a.example() == b.example() && tightened(a - b) == 0;
} catch (const InputError&) {
  return false;
}

Truth prove_equal(const Sym& a, const Sym& b) {
  if (a == b) return Truth::Yes;
  if (at_most(a, b, 1) || at_most(b, a, 1) || differ_in_residue(a, b)) return Truth::No;
  if (at_most(a, b, 0) && at_most(b, a, 0)) return Truth::Yes;
  return are_one_size_spelled_apart(a, b) ? Truth::Yes : Truth::Unknown;
}

Condition join(Kind kind, Condition a, Condition b) {
  Condition joined{.kind = kind};
  for (Condition* side : {&a, &b}) {
    if (side->kind == kind) {
      std::ranges::move(side->parts, std::back_inserter(joined.parts));
    } else {
      joined.parts.push_back(std::move(*side));
    }
  }
  return joined.parts.size() == 1 ? joined.parts.front() : joined;
}

}  // namespace

bool Condition::example() const {
  switch (kind) {
    case Kind::Equal:
      return lhs.example() == rhs.example();
    case Kind::NotEqual:
      return lhs.example() != rhs.example();
    case Kind::Less:
      return lhs.example() < rhs.example();
    case Kind::LessEqual:
      return lhs.example() <= rhs.example();
    case Kind::And:
      return std::ranges::all_of(parts, &Condition::example);
    case Kind::Or:
      break;
  }
  return std::ranges::any_of(parts, &Condition::example);
}

void Condition::visit(const std::function<void(const Atom&)>& visitor) const {
  lhs.visit(visitor);
  rhs.visit(visitor);
  for (const Condition& part : parts) part.visit(visitor);
}

Condition Condition::substitute(const Sym::Substitution& replacement) const {
  Condition result{kind, lhs.substitute(replacement), rhs.substitute(replacement), {}};
  for (const Condition& part : parts) result.parts.push_back(part.substitute(replacement));
  return result;
}

Condition equal(Sym a, Sym b) { return {Kind::Equal, std::move(a), std::move(b), {}}; }
Condition not_equal(Sym a, Sym b) { return {Kind::NotEqual, std::move(a), std::move(b), {}}; }
Condition less(Sym a, Sym b) { return {Kind::Less, std::move(a), std::move(b), {}}; }
Condition less_equal(Sym a, Sym b) { return {Kind::LessEqual, std::move(a), std::move(b), {}}; }
Condition operator&&(Condition a, Condition b) {
  return join(Kind::And, std::move(a), std::move(b));
}
Condition operator||(Condition a, Condition b) {
  return join(Kind::Or, std::move(a), std::move(b));
}

Condition operator!(const Condition& condition) {
  if (condition.kind == Kind::Equal) return not_equal(condition.lhs, condition.rhs);
  if (condition.kind == Kind::NotEqual) return equal(condition.lhs, condition.rhs);
  if (condition.kind == Kind::Less) return less_equal(condition.rhs, condition.lhs);
  if (condition.kind == Kind::LessEqual) return less(condition.rhs, condition.lhs);
  Condition negated{.kind = condition.kind == Kind::And ? Kind::Or : Kind::And};
  for (const Condition& part : condition.parts) negated.parts.push_back(!part);
  return negated;
}

Truth prove(const Condition& condition) {
  const Sym& a = condition.lhs;
  const Sym& b = condition.rhs;
  if (condition.kind == Kind::Equal) return prove_equal(a, b);
  if (condition.kind == Kind::NotEqual) return opposite(prove_equal(a, b));
  if (condition.kind == Kind::Less || condition.kind == Kind::LessEqual) {
    const int64_t margin = condition.kind == Kind::Less ? 1 : 0;
    if (at_most(a, b, margin)) return Truth::Yes;
    return at_most(b, a, 1 - margin) ? Truth::No : Truth::Unknown;
  }
  const Truth decisive = condition.kind == Kind::And ? Truth::No : Truth::Yes;
  Truth result = opposite(decisive);
  for (const Condition& part : condition.parts) {
    const Truth truth = prove(part);
    if (truth == decisive) return decisive;
    if (truth == Truth::Unknown) result = truth;
  }
  return result;
}

}  // namespace graphopt
