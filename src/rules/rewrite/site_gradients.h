// How gradients pass through a site in the model's backward. Each objection is a reason, or empty.
#pragma once

#include <string>
#include <vector>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"

namespace graphopt::rules {

// The tensors that the site's nodes read from outside it, captured or not.
std::vector<Value*> outside_operands(const Site& site);

// False only if it is certain that none does.
bool may_pass_gradient(const Site& site, const GradientFlow& flow);

// Objects if the site's backward cannot be told from the rest.
std::string object_to_unknown_flow(const Site& site, const GradientFlow& flow);
// Objects if the model stops a gradient inside the site where the pattern does not.
std::string object_to_stopped_gradient(const Site& site, const GradientFlow& flow);
// Objects if a capture and its twin get different gradients. The replacement would read only one.
std::string object_to_twins(const Site& site, const GradientFlow& flow);

// Whether a node of the site sends the value a part of its gradient.
bool gets_gradient_from(const Value& value, const GradientFlow::Region& region,
                        const GradientFlow& flow);
// The backward nodes that lead from the gradients of its outputs to those of its inputs.
std::vector<const Node*> derivative_of(const Site& site, const GradientFlow& flow);

// A node of `captured` that computes something that `derived` does not, as a tensor's hook would;
// or a collective that only one of them has. Null if there is none.
const Node* find_foreign_step(const std::vector<Node*>& captured,
                              const std::vector<Node*>& derived);

}  // namespace graphopt::rules
