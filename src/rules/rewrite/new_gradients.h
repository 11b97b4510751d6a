// Gradients that a replacement would pass on where its pattern, by a comparison or a cast to an
// integer, passes none.
#pragma once

#include <functional>
#include <string>

#include "rules/rewrite/gradient_flow.h"
#include "rules/rewrite/rehearsal.h"

namespace graphopt::rules {

// The reason, if the model's backward lacks the steps before or after such a gradient; or empty.
std::string object_to_new_gradient(const Site& site, const GradientFlow& flow,
                                   const std::function<Rehearsal&()>& rehearse);

}  // namespace graphopt::rules
