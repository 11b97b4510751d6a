// The calls in a rule: which ops they name, and the nodes that they build.
#pragma once

#include "graphopt/builder.h"
#include "rules/language/syntax.h"

namespace graphopt::rules {

// What torch.flatten makes of the sizes. Nothing if they lack those dims.
std::optional<Shape> flattened(const Shape& sizes, int64_t first, int64_t last);

// Whether the schema has a place for each of the call's arguments, and a default for the rest.
bool fits(const Expr& call, const Schema& schema);

// Throws an InputError if a call in the rule names no op, or fits none of its overloads.
void check_calls(const Rule& rule, OpTable& ops);

// A tensor, or a list if the op has several results.
// `before_adding`, if there is one, is shown the overload that was chosen, with its arguments.
Arg build_call(Builder& builder, const Expr& call, Arg::List positional, const Keywords& keywords,
               const std::function<void(const Call&)>& before_adding);

}  // namespace graphopt::rules
