#pragma once

#include <vector>

#include "rules/language/syntax.h"
#include "rules/rewrite/retyping.h"

namespace graphopt::rules {

struct PassOutcome {
  int64_t hits = 0;
  std::vector<const Node*> edited;  // the nodes that are new, or have other arguments
};

// Afterwards the nodes are in order, the new types have flowed, and the graph is verified.
PassOutcome run_user_pass(Graph& graph, const Entry& entry, Retyper& retyper);

}  // namespace graphopt::rules
