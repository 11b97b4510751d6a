#pragma once

#include <set>
#include <string>
#include <string_view>

#include "graphopt/graph.h"

namespace graphopt::rules {

// The forms of written-out attention that a graph with ops of the `present` families could hold.
std::string attention_rules(const Graph& graph, const std::set<std::string_view>& present,
                            bool is_for_gpu);

}  // namespace graphopt::rules
