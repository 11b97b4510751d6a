#pragma once

#include <set>
#include <string>
#include <string_view>

namespace graphopt::rules {

// The name of the logits in the forms that let other nodes use them too.
inline constexpr std::string_view kSharedLogits = "shared";

// The forms of a projection and its loss that a graph with ops of the `present` families could
// hold.
std::string projected_loss_rules(const std::set<std::string_view>& present, bool is_for_gpu);

}  // namespace graphopt::rules
