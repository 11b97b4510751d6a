#include "ir/value_names.h"

#include <unordered_map>

#include "ir/lexer.h"

namespace graphopt {

std::vector<std::string> unique_value_names(const Graph& graph) {
  std::vector<std::string> names(graph.value_count());
  std::unordered_map<std::string, int> suffixes;
  const auto assign = [&](const Value* value) {
    if (value == nullptr) return;
    const std::string stem = is_name(value->name()) ? value->name() : "v";
    std::string name = stem;
    while (!suffixes.emplace(name, 0).second) name = stem + "_" + std::to_string(++suffixes[stem]);
    names[value->id()] = std::move(name);
  };
  for (const Input& input : graph.inputs()) assign(input.value);
  for (const Constant& constant : graph.constants()) {
    if (constant.value->is_used()) assign(constant.value);
  }
  for (const Tangent& tangent : graph.tangents()) assign(tangent.value);
  const std::vector<Node*> nodes = graph.nodes();
  for (const Phase phase : {Phase::Forward, Phase::Backward}) {
    for (const Node* node : nodes) {
      if (node->phase != phase) continue;
      for (const Value* result : node->results()) assign(result);
    }
  }
  return names;
}

}  // namespace graphopt
