// Finds out, before a site is rewritten, whether the ops that a rule file declares take its
// operands.
#pragma once

#include <string>

#include "rules/match/site.h"

namespace graphopt::rules {

// Whether the rule's forward steps call an op that has a shape function.
bool calls_declared_op(const Rule& rule, OpTable& ops);

// Builds those steps and takes them back. Returns why a shape function refused, or nothing.
std::string rehearse(Graph& graph, const Site& site);

}  // namespace graphopt::rules
