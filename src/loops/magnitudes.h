// How large the numbers in index arithmetic can be, and when an index has grown too intricate.
#pragma once

#include <set>

#include "loops/expr.h"

namespace graphopt {

// Bounds on the absolute values of expressions and of all their parts, in the symbols alone. A
// bound that is a constant beyond 64 bits throws an InputError.
class Magnitudes {
 public:
  Sym of(const Sym& value);
  void add(const Condition& condition);
  // A sum or a product may wrap around and still give the right address, but an operand of a
  // division or a comparison may not. This adds a bound for each such operand in `node` that could
  // leave 64 bits at some sizes.
  void add_unbounded_operands(const ExprNode& node);

  std::set<Sym> all;  // every bound that has been computed or added

 private:
  Sym of_atom(const AtomRef& atom);
};

// Whether every index is a polynomial in the loop variables, and nothing depends on a condition.
bool has_only_plain_indices(const Expr& element);

// Whether an index is so long that storing an operand is cheaper than computing it, or could
// overflow at sizes that fit in memory.
bool has_intricate_index(const Expr& element);

}  // namespace graphopt
