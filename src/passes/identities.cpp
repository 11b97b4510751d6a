#include "graphopt/passes.h"

namespace graphopt {

void remove_identities(Graph& graph) {
  const auto output_bases = graph.output_bases();
  for (Node* node : graph.nodes()) {
    if (!node->op().simplify || node->is_opaque || output_bases.contains(node->result())) continue;
    if (Value* same = node->op().simplify(*node)) {
      graph.replace_uses(node->result(), same);
      graph.erase(*node);
    }
  }
}

}  // namespace graphopt
