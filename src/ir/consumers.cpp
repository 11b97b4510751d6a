#include "ir/consumers.h"

#include <algorithm>

namespace graphopt {

int64_t example_elements(const Value& value) {
  int64_t elements = 1;
  for (const Sym& size : value.type().sizes) elements *= size.example();
  return elements;
}

ConsumerAnalysis::ConsumerAnalysis(const Graph& graph)
    : bases_(graph.value_count()), consumers_(graph.value_count()) {
  const auto consumers = [&](Value* value, Phase phase) -> Consumers& {
    return consumers_[base(value)->id()][static_cast<size_t>(phase)];
  };
  for (const Node* node : graph.nodes()) {
    if (node->is_view()) {
      for (const Value* result : node->results()) bases_[result->id()] = base(node->operands()[0]);
      continue;
    }
    std::vector<Value*> operands = node->operands();
    std::ranges::sort(operands, {}, &Value::id);
    operands.erase(std::ranges::unique(operands).begin(), operands.end());
    for (Value* operand : operands) {
      Consumers& entry = consumers(operand, node->phase);
      ++entry.count;
      if (!node->fuses_operands()) {
        entry.need_memory = true;
        continue;
      }
      const int64_t reads = std::max(example_elements(*operand), example_elements(*node->result()));
      // Padding and concatenation also have larger results, but read each element once.
      const bool repeats = operand != base(operand) && !is_dense(operand->type());
      if (reads >= 2 * example_elements(*base(operand)) && (repeats || !node->op().traits.places)) {
        entry.broadcast = true;
      }
    }
  }
  for (const Exit& exit : graph.exits()) {
    Consumers& entry = consumers(exit.value, exit.phase);
    ++entry.count;
    entry.need_memory = entry.need_memory || exit.kind != Exit::Kind::Mutation;
  }
}

}  // namespace graphopt
