// Ops whose block gives a formula.
#pragma once

#include "rules/language/syntax.h"

namespace graphopt::rules {

// Gives the op the formula, and from it whatever it lacks of its types, its derivative and its
// purity.
void define_by_formula(Op& op, OpFormula formula, OpTable& ops);

}  // namespace graphopt::rules
