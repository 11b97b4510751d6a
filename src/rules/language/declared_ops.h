// The custom ops that rule files declare.
#pragma once

#include <vector>

#include "rules/language/syntax.h"

namespace graphopt::rules {

class Evaluator;

// Why the bound operands do not fit the case's types and conditions, or nothing. If they do, their
// sizes are bound too, and what cannot be proved is among the evaluator's needs.
std::optional<std::string> fit_operands(const ShapeCase& shapes, Bindings& bindings,
                                        Evaluator& evaluator);

// An op that libtorch runs, or the one that `ops` has with this schema.
Op declare_op(const OpTable& ops, Schema schema);

// After those of any earlier declaration. The first case that fits a call gives its types.
void add_shape_cases(Op& op, std::vector<ShapeCase> cases);

Derivative to_derivative(OpBackward backward);

// Has `op` run as `writer`, whose own results and new values are its results.
void pair_with_writer(Op& op, const Op& writer);

bool has_shape_cases(const Op& op);
// Why none of them fits the call, or nothing.
std::string refusal_by_shape_cases(const Call& call);

}  // namespace graphopt::rules
