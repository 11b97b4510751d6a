#pragma once

#include <vector>

#include "graphopt/target.h"

namespace graphopt {

// Takes down what later passes have added to a decomposed graph: any node that is not among
// `partitioned`, and the copies that partitioning saves. The rest must not get a kernel twice.
void decompose_additions(Graph& graph, const Target& target, const std::vector<Node*>& partitioned);

}  // namespace graphopt
