// Puts a rule's own backward in the place of the one that autograd gave its pattern.
#pragma once

#include <string>
#include <vector>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"

namespace graphopt::rules {

// Why the rule's own backward cannot be used at the site, or nothing.
std::string object_to_backward(const Site& site, const GradientFlow& flow);

// For a site to which there is no such objection.
bool gives_every_gradient(const Site& site, const GradientFlow& flow);

// Runs once the replacements are built, and before any use has moved to them. With
// `keeps_old_types`, each gradient has the type that the model's backward has for it, whatever a
// rewrite has made of its tensor. Returns the new nodes.
std::vector<Node*> add_own_backward(Site& site, const std::vector<Value*>& replacements,
                                    GradientFlow& flow, bool keeps_old_types);

}  // namespace graphopt::rules
