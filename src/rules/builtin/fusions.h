// Built-in rules that put one routine, and its own backward, in the place of several ops.
#pragma once

#include <string>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"

namespace graphopt::rules {

enum class Fusions : uint8_t { None, ForCpu, ForGpu };

// Those that could match in this graph.
Book fusions_for(Graph& graph, Fusions fusions);

// Why a fusion would be wrong at the site, or no gain; or nothing. `flow` is null without backward.
std::string object_to_fusion(const Site& site, const GradientFlow* flow);

}  // namespace graphopt::rules
