#include "loops/magnitudes.h"

#include <algorithm>

#include "graphopt/error.h"
#include "ir/interval.h"

namespace graphopt {
namespace {

// Each reshape of a transposed tensor multiplies an index's length by four or more. Windowed
// attention, the most involved use of views in common models, stays below this.
constexpr int kMostOperations = 64;
// Each division inside another can multiply the dividend by a size. Two keep it below the square
// of the number of elements.
constexpr int kDeepestUnboundedDivision = 2;

// Measures only the part of an expression that depends on loop variables.
struct Intricacy {
  int operations = 0;    // variables, and the quotients, minima and maxima of them
  int divisions = 0;     // the deepest nesting of quotients
  bool is_plain = true;  // whether it is a polynomial in the variables

  void add(const Intricacy& other) {
    operations += other.operations;
    divisions = std::max(divisions, other.divisions);
    is_plain = is_plain && other.is_plain;
  }
};

Intricacy intricacy(const Sym& value) {
  Intricacy total;
  for (const Term& term : value.terms()) {
    for (const AtomRef& atom : term.factors) {
      if (atom->kind == Atom::Kind::Variable) {
        ++total.operations;
        continue;
      }
      Intricacy inside = intricacy(atom->lhs);
      inside.add(intricacy(atom->rhs));
      if (inside.operations == 0) continue;
      total.add({inside.operations + 1,
                 inside.divisions + (atom->kind == Atom::Kind::FloorDiv ? 1 : 0), false});
    }
  }
  return total;
}

void for_each_side(const Condition& condition, const std::function<void(const Sym&)>& visitor) {
  if (condition.kind < Condition::Kind::And) {
    visitor(condition.lhs);
    visitor(condition.rhs);
  }
  for (const Condition& part : condition.parts) for_each_side(part, visitor);
}

Intricacy intricacy(const ExprNode& node) {
  Intricacy total = intricacy(node.index);
  for_each_side(node.guard, [&](const Sym& side) { total.add(intricacy(side)); });
  return total;
}

Sym absolute(const Sym& value) { return always(less_equal(0, value)) ? value : max(value, -value); }

bool may_overflow(const ExprNode& node, int divisions) try {
  Magnitudes magnitudes;
  magnitudes.add_unbounded_operands(node);
  for (const Sym& bound : magnitudes.all) static_cast<void>(bound.example());
  return divisions > kDeepestUnboundedDivision && !magnitudes.all.empty();
} catch (const InputError&) {
  return true;  // A bound overflows even at the example sizes.
}

}  // namespace

Sym Magnitudes::of(const Sym& value) {
  Sym sum = absolute(value.constant_term());
  for (const Term& term : value.terms()) {
    Sym bound = absolute(term.coefficient);
    for (const AtomRef& atom : term.factors) bound = bound * of_atom(atom);
    sum = sum + bound;
  }
  return *all.insert(sum).first;
}

void Magnitudes::add(const Condition& condition) {
  for_each_side(condition, [&](const Sym& side) { of(side); });
}

void Magnitudes::add_unbounded_operands(const ExprNode& node) {
  const auto add_operand = [&](const Sym& operand) {
    const Interval range = operand.bounds();
    if ((is_infinite(range.min) || is_infinite(range.max)) && has_variables(operand)) of(operand);
  };
  const auto add_inner_operands = [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Variable) return;
    add_operand(atom.lhs);
    add_operand(atom.rhs);
  };
  node.index.visit(add_inner_operands);
  node.guard.visit(add_inner_operands);
  for_each_side(node.guard, add_operand);
}

Sym Magnitudes::of_atom(const AtomRef& atom) {
  if (atom->kind == Atom::Kind::Variable) return of(atom->lhs);
  if (!has_variables(Sym(atom))) return absolute(Sym(atom));
  const Sym left = of(atom->lhs);
  const Sym right = of(atom->rhs);
  if (atom->kind != Atom::Kind::FloorDiv) return left + right;
  // A divisor that may be 0 is harmless: no element is read at sizes where it is.
  const bool shrinks = !has_variables(atom->rhs) && always(less_equal(0, atom->rhs));
  return shrinks ? floordiv(left, atom->rhs) + 1 : left;
}

bool has_only_plain_indices(const Expr& element) {
  bool is_plain = true;
  for_each_node(element, [&](const ExprNode& node) {
    is_plain = is_plain && is_true(node.guard) && intricacy(node.index).is_plain;
  });
  return is_plain;
}

bool has_intricate_index(const Expr& element) {
  bool found = false;
  for_each_node(element, [&](const ExprNode& node) {
    if (found) return;
    const Intricacy own = intricacy(node);
    found = own.operations > kMostOperations ||
            (own.divisions > 1 && may_overflow(node, own.divisions));
  });
  return found;
}

}  // namespace graphopt
