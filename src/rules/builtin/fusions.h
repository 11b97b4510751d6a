// Built-in rules that put one routine, and its own backward, in the place of several ops.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "graphopt/target.h"
#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"

namespace graphopt::rules {

inline constexpr std::array<std::string_view, 4> kFusionNames = {
    "attention", "grouped_heads", "projected_loss", "embedding_gradient"};

bool is_fusion(std::string_view name);

struct FusionLimits {
  const Target* target = cpu_target().get();
  std::vector<std::string> whole_ops;  // kept, or wanted by the target
  std::vector<std::string> disabled;
};

// The text of those that could match in this graph.
std::string fusion_rules(const Graph& graph, const FusionLimits& limits);

// Why a fusion would be wrong at the site, or no gain; or nothing. `flow` is null without backward.
// `edited` has the nodes that the user's rewrites have changed, other than by differentiating.
std::string object_to_fusion(const Site& site, const GradientFlow* flow,
                             const GradientFlow::Region& edited, const FusionLimits& limits);

}  // namespace graphopt::rules
