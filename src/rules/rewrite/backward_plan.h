// Decides which backward a rewritten site gets: the rule's own lines, or else the replacement's
// derivative. The model's stays only for a replacement that stands for the same value.
#pragma once

#include <functional>
#include <string>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"
#include "rules/rewrite/rehearsal.h"

namespace graphopt::rules {

// Sets Site::backward, or returns why no backward would be right. It is for a site in forward
// through which a gradient may pass. `flow` is null if the backward is in another graph.
std::string plan_backward(Site& site, const GradientFlow* flow,
                          const std::function<Rehearsal&()>& rehearse);

}  // namespace graphopt::rules
