// Derives the backward of what rewrites have added to forward, or have given other sizes or dtypes.
#pragma once

#include <vector>

#include "rules/rewrite/gradient_flow.h"

namespace graphopt::rules {

// Those of the nodes whose derivative was made for other types, and can be dropped.
std::vector<Node*> find_outdated(const std::vector<Node*>& retyped, const GradientFlow& flow);

// The results of `added` have the parts of the values that they replace.
void derive_again(Graph& graph, GradientFlow& flow, const std::vector<Node*>& added,
                  const std::vector<Node*>& outdated);

}  // namespace graphopt::rules
