#include <ranges>

#include "graphopt/passes.h"

namespace graphopt {

void eliminate_dead_code(Graph& graph) {
  for (Node* node : std::views::reverse(graph.nodes())) {
    if (!node->is_used() && !node->op().traits.effectful) graph.erase(*node);
  }
}

}  // namespace graphopt
