// Puts a rule's own backward in the place of the one that autograd gave its pattern.
#pragma once

#include <string>
#include <vector>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"
#include "rules/rewrite/retyping.h"

namespace graphopt::rules {

// Why the site's backward cannot be told from the rest, or nothing.
std::string object_to_backward(const Site& site, const GradientFlow& flow);

// These two are for a site to which there is no such objection.
bool gives_every_gradient(const Site& site, const GradientFlow& flow);
// The backward nodes that lead from the gradients of its outputs to those of its inputs.
std::vector<const Node*> replaced_derivative(const Site& site, const GradientFlow& flow);

// Runs once the replacement's nodes are built, and before any use has moved to them. Returns false
// if no gradient flows through the site. Adds the nodes that may now be unused to `garbage`.
bool replace_backward(Graph& graph, Site& site, GradientFlow& flow, Retyper& retyper,
                      std::vector<Node*>& garbage);

}  // namespace graphopt::rules
