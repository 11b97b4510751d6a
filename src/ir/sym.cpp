// Polynomials: their normal form, arithmetic, bounds and substitution.
#include "graphopt/sym.h"

#include <algorithm>
#include <iterator>

#include "ir/checked.h"
#include "ir/interval.h"
#include "support/format.h"
#include "support/hash.h"

namespace graphopt {
namespace {

int64_t add(int64_t a, int64_t b) { return checked<&Checked::add>(a, b); }
int64_t multiply(int64_t a, int64_t b) { return checked<&Checked::multiply>(a, b); }

std::strong_ordering compare_atoms(const AtomRef& a, const AtomRef& b) { return *a <=> *b; }

// Highest degree first, which is the monomial order that division needs.
std::strong_ordering compare_factors(const Term& a, const Term& b) {
  if (const auto order = b.factors.size() <=> a.factors.size(); order != 0) return order;
  return std::lexicographical_compare_three_way(a.factors.begin(), a.factors.end(),
                                                b.factors.begin(), b.factors.end(), compare_atoms);
}

void append_scaled(std::vector<Term>& out, std::span<const Term> terms, int64_t scale) {
  if (scale == 0) return;
  for (const Term& term : terms) out.push_back({multiply(term.coefficient, scale), term.factors});
}

size_t hash_atom(const Atom& atom) {
  if (atom.kind == Atom::Kind::Symbol) return std::hash<std::string>()(atom.name);
  if (atom.kind == Atom::Kind::Variable) return atom.id;
  return hash_combine(hash_combine(static_cast<size_t>(atom.kind), atom.lhs.hash()),
                      atom.rhs.hash());
}

Sym substitute_atom(const AtomRef& atom, const Sym::Substitution& replacement) {
  switch (atom->kind) {
    case Atom::Kind::Symbol:
    case Atom::Kind::Variable:
      if (auto replaced = replacement(*atom)) return *std::move(replaced);
      return Sym(atom);
    case Atom::Kind::FloorDiv:
      return floordiv(atom->lhs.substitute(replacement), atom->rhs.substitute(replacement));
    case Atom::Kind::Min:
      return min(atom->lhs.substitute(replacement), atom->rhs.substitute(replacement));
    case Atom::Kind::Max:
      return max(atom->lhs.substitute(replacement), atom->rhs.substitute(replacement));
    default:
      return to_integer(atom->kind, atom->real.substitute(replacement));
  }
}

}  // namespace

Sym::Sym(AtomRef atom) : Sym(0, {Term{1, {std::move(atom)}}}) {}

Sym::Sym(int64_t constant, std::vector<Term> terms) : constant_(constant) {
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return compare_factors(a, b) < 0; });
  std::vector<Term> merged;
  merged.reserve(terms.size());
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant_ = add(constant_, term.coefficient);
    } else if (!merged.empty() && compare_factors(merged.back(), term) == 0) {
      merged.back().coefficient = add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<std::vector<Term>>(std::move(merged));
}

Sym Sym::symbol(std::string name, Interval bounds, int64_t example) {
  return Sym(
      std::make_shared<Atom>(Atom{.name = std::move(name), .bounds = bounds, .example = example}));
}

Sym Sym::variable(int id, Sym extent) {
  if (extent == 1) return 0;
  const int64_t last = std::max<int64_t>((extent.bounds() + Interval{-1, -1}).max, 0);
  return Sym(std::make_shared<Atom>(
      Atom{.kind = Atom::Kind::Variable, .id = id, .lhs = std::move(extent), .bounds = {0, last}}));
}

std::span<const Term> Sym::terms() const {
  return terms_ ? std::span<const Term>(*terms_) : std::span<const Term>();
}

const Atom* Sym::atom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

int64_t Sym::example() const {
  int64_t sum = constant_;
  for (const Term& term : terms()) {
    int64_t value = term.coefficient;
    for (const AtomRef& factor : term.factors) value = multiply(value, factor->example);
    sum = add(sum, value);
  }
  return sum;
}

Interval Sym::bounds() const {
  Interval sum{constant_, constant_};
  for (const Term& term : terms()) {
    Interval value{term.coefficient, term.coefficient};
    for (const AtomRef& factor : term.factors) value = value * factor->bounds;
    sum = sum + value;
  }
  return sum;
}

size_t Sym::hash() const {
  auto seed = static_cast<size_t>(constant_);
  for (const Term& term : terms()) {
    seed = hash_combine(seed, term.coefficient);
    for (const AtomRef& factor : term.factors) seed = hash_combine(seed, hash_atom(*factor));
  }
  return seed;
}

void Sym::visit(const std::function<void(const Atom&)>& visitor) const {
  for (const Term& term : terms()) {
    for (const AtomRef& factor : term.factors) {
      visitor(*factor);
      if (factor->kind == Atom::Kind::Symbol || factor->kind == Atom::Kind::Variable) continue;
      factor->lhs.visit(visitor);
      factor->rhs.visit(visitor);
      factor->real.visit(visitor);
    }
  }
}

bool Sym::contains(const Atom& atom) const {
  bool found = false;
  visit([&](const Atom& other) { found = found || other == atom; });
  return found;
}

Sym Sym::substitute(const Substitution& replacement) const {
  if (is_constant()) return *this;
  int64_t constant = constant_;
  std::vector<Term> sum;
  for (const Term& term : terms()) {
    Sym value = term.coefficient;
    for (const AtomRef& factor : term.factors) value = value * substitute_atom(factor, replacement);
    constant = add(constant, value.constant_);
    append_scaled(sum, value.terms(), 1);
  }
  return {constant, std::move(sum)};
}

std::strong_ordering operator<=>(const Sym& a, const Sym& b) {
  if (a.terms_ != b.terms_) {
    const auto order = std::lexicographical_compare_three_way(
        a.terms().begin(), a.terms().end(), b.terms().begin(), b.terms().end(),
        [](const Term& x, const Term& y) {
          const auto factors = compare_factors(x, y);
          return factors != 0 ? factors : x.coefficient <=> y.coefficient;
        });
    if (order != 0) return order;
  }
  return a.constant_ <=> b.constant_;
}

std::strong_ordering operator<=>(const Atom& a, const Atom& b) {
  if (&a == &b) return std::strong_ordering::equal;
  return std::tie(a.kind, a.id, a.name, a.lhs, a.rhs, a.real) <=>
         std::tie(b.kind, b.id, b.name, b.lhs, b.rhs, b.real);
}

Sym operator+(const Sym& a, const Sym& b) {
  if (a == 0) return b;
  if (b == 0) return a;
  std::vector<Term> terms;
  append_scaled(terms, a.terms(), 1);
  append_scaled(terms, b.terms(), 1);
  return {add(a.constant_term(), b.constant_term()), std::move(terms)};
}

Sym operator-(const Sym& a, const Sym& b) {
  std::vector<Term> terms;
  append_scaled(terms, a.terms(), 1);
  append_scaled(terms, b.terms(), -1);
  return {checked<&Checked::subtract>(a.constant_term(), b.constant_term()), std::move(terms)};
}

Sym operator-(const Sym& a) { return 0 - a; }

Sym operator*(const Sym& a, const Sym& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  constexpr size_t kMostTerms = 4096;
  if (a.terms().size() * b.terms().size() > kMostTerms) fail("a size expression is too large");
  std::vector<Term> terms;
  append_scaled(terms, a.terms(), b.constant_term());
  append_scaled(terms, b.terms(), a.constant_term());
  for (const Term& x : a.terms()) {
    for (const Term& y : b.terms()) {
      Term& term = terms.emplace_back(multiply(x.coefficient, y.coefficient));
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors),
                         [](const AtomRef& p, const AtomRef& q) { return *p < *q; });
    }
  }
  return {multiply(a.constant_term(), b.constant_term()), std::move(terms)};
}

Sym product(std::span<const Sym> factors) {
  Sym result = 1;
  for (const Sym& factor : factors) result = result * factor;
  return result;
}

std::optional<Linear> as_linear(const Sym& value, const Atom& atom) {
  std::vector<Term> slope;
  std::vector<Term> rest;
  for (Term term : value.terms()) {
    const size_t power = std::erase_if(term.factors, [&](const AtomRef& f) { return *f == atom; });
    if (power > 1) return std::nullopt;
    (power == 1 ? slope : rest).push_back(std::move(term));
  }
  return Linear{{0, std::move(slope)}, {value.constant_term(), std::move(rest)}};
}

}  // namespace graphopt
