#include "rules/rewrite/user_pass.h"

#include <algorithm>
#include <unordered_map>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "rules/rewrite/editing.h"

namespace graphopt::rules {

PassOutcome run_user_pass(Graph& graph, const Entry& entry, Retyper& retyper) {
  // What each node was typed for, since the pass may change any operand or any type.
  struct Before {
    std::vector<Arg> args;
    std::vector<TensorType> types;
  };
  std::unordered_map<const Node*, Before> before;
  for (const Node* node : graph.nodes()) {
    before[node].args = node->args();
    for (const Value* operand : node->operands()) before[node].types.push_back(operand->type());
  }
  PassOutcome outcome{entry.pass(graph)};
  sort_graph(graph);
  eliminate_dead_code(graph);
  for (const Node* node : graph.nodes()) {
    const auto& [args, types] = before[node];
    if (args != node->args()) outcome.edited.push_back(node);
    const std::vector<Value*> operands = node->operands();
    for (size_t i = 0; i < std::min(operands.size(), types.size()); ++i) {
      if (operands[i]->type() == types[i]) continue;
      retyper.changed(*operands[i], types[i],
                      std::make_shared<const Cause>(entry.name, operands[i]->name(), operands[i]));
    }
  }
  retyper.check();
  verify(graph);
  return outcome;
}

}  // namespace graphopt::rules
