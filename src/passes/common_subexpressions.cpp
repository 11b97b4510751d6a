#include <algorithm>
#include <unordered_map>

#include "graphopt/passes.h"
#include "ir/writes.h"
#include "support/hash.h"

namespace graphopt {
namespace {

bool commutes(const Node& node) {
  const std::vector<Parameter>& parameters = node.op().schema.parameters;
  for (size_t i = 2; i < parameters.size(); ++i) {
    if (parameters[i].default_value != node.args()[i]) return false;
  }
  return node.op().traits.commutative;
}

size_t hash(const Node& node) {
  // A sum does not depend on the operands' order.
  size_t sum = std::hash<std::string>()(node.op().name());
  for (const Arg& arg : node.args()) sum += hash_combine(0, arg.hash());
  return sum;
}

bool are_equivalent(const Node& a, const Node& b) {
  if (&a.op() != &b.op()) return false;
  const bool are_swapped =
      commutes(a) && commutes(b) && a.args()[0] == b.args()[1] && a.args()[1] == b.args()[0];
  return (a.args() == b.args() || are_swapped) && a.result_types() == b.result_types();
}

}  // namespace

void eliminate_common_subexpressions(Graph& graph) {
  const auto output_bases = graph.output_bases();
  std::unordered_multimap<size_t, Node*> seen;
  for (Node* node : graph.nodes()) {
    if (!node->is_pure()) continue;
    const size_t key = hash(*node);
    const auto [first, last] = seen.equal_range(key);
    const auto twin = std::find_if(first, last, [&](const auto& entry) {
      return entry.second->phase <= node->phase && are_equivalent(*entry.second, *node);
    });
    const bool is_output = std::ranges::any_of(
        node->results(), [&](const Value* r) { return output_bases.contains(r); });
    if (twin == last || is_output || is_write_to_input(graph, *node)) {
      seen.emplace(key, node);
      continue;
    }
    for (Value* result : node->results()) {
      if (result != nullptr) graph.replace_uses(result, twin->second->result(result->index()));
    }
    graph.erase(*node);
  }
}

}  // namespace graphopt
