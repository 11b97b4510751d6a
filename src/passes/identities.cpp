#include <algorithm>

#include "graphopt/passes.h"
#include "ir/writes.h"
#include "ops/torch_ops.h"

namespace graphopt {
namespace {

// The storage that custom ops are given.
std::unordered_set<const Value*> lent_bases(const Graph& graph) {
  std::unordered_set<const Value*> bases;
  for (const Node* node : graph.nodes()) {
    if (!ops::may_keep_operands(node->op())) continue;
    for (Value* operand : node->operands()) bases.insert(operand->base());
  }
  return bases;
}

// Whether an op that can fail may lie between the copy that writes an input and the copy's source.
bool orders_a_write(const Graph& graph, const Node& node, const Value& source) {
  if (!is_write_to_input(graph, node)) return false;
  const Node* producer = source.producer();
  return producer == nullptr || graph.next(*producer) != &node;
}

}  // namespace

void remove_identities(Graph& graph) {
  const auto output_bases = graph.output_bases();
  const auto lent = lent_bases(graph);
  for (Node* node : graph.nodes()) {
    if (!node->op().simplify || node->is_opaque || output_bases.contains(node->result())) continue;
    Value* same = node->op().simplify(*node);
    if (same == nullptr || orders_a_write(graph, *node, *same)) continue;
    // An op that keeps a copy of an input must not see later writes to that input.
    if (lent.contains(node->result()) && same->base()->producer() == nullptr) continue;
    graph.replace_uses(node->result(), same);
    graph.erase(*node);
  }
}

}  // namespace graphopt
