#include "passes/recomputation.h"

#include <algorithm>
#include <map>

namespace graphopt {

void replace_operands(Graph& graph, Node* user, const std::function<Value*(Value*)>& replacement) {
  if (user != nullptr) {
    std::vector<Arg> args = user->args();
    for (Arg& arg : args) arg = arg.map_values(replacement);
    return graph.set_args(*user, std::move(args));
  }
  for (int exit = 0; exit < std::ssize(graph.exits()); ++exit) {
    if (graph.exits()[exit].phase == Phase::Backward)
      graph.set_exit_value(exit, replacement(graph.exits()[exit].value));
  }
}

Value* Recomputation::in_backward(Value* value, Node* user) {
  std::vector<Value*> stack = {value};
  while (!stack.empty()) {
    const Value* top = stack.back();
    if (!is_pending(top)) {
      stack.pop_back();
      continue;
    }
    const Node& original = *top->producer();
    const size_t height = stack.size();
    std::ranges::copy_if(original.operands(), std::back_inserter(stack),
                         [&](const Value* operand) { return is_pending(operand); });
    if (stack.size() == height) repeat(original, user);
  }
  return current(value);
}

bool Recomputation::is_pending(const Value* value) const {
  return value->phase() == Phase::Forward && value->producer() != nullptr &&
         !copies_.contains(value) && is_recomputed_(*value);
}

Value* Recomputation::current(Value* value) const {
  const auto copy = copies_.find(value);
  return copy != copies_.end() ? copy->second : value;
}

void Recomputation::repeat(const Node& original, Node* user) {
  std::vector<Arg> args = original.args();
  for (Arg& arg : args) arg = arg.map_values([&](Value* value) { return current(value); });
  Node* copy =
      graph_.insert(user, original.op(), std::move(args), original.result_types(), Phase::Backward);
  copy->origin = original.origin;
  copy->is_opaque = original.is_opaque;
  copy->has_recorded_types = original.has_recorded_types;
  for (const Value* result : original.results()) {
    if (result == nullptr) continue;
    Value* twin = copies_[result] = copy->result(result->index());
    twin->set_name(result->name());
  }
}

void recompute_checkpoints(Graph& graph) {
  std::map<int, Recomputation> by_checkpoint;
  for (Node* node : graph.nodes()) {
    const int checkpoint = node->origin.checkpoint;
    if (node->phase != Phase::Backward || checkpoint < 0) continue;
    const auto is_recomputed = [checkpoint](const Value& value) {
      const Node& producer = *value.producer();
      return producer.origin.checkpoint == checkpoint && !producer.origin.is_saved_by_policy &&
             producer.is_pure();
    };
    Recomputation& region =
        by_checkpoint.try_emplace(checkpoint, graph, is_recomputed).first->second;
    replace_operands(graph, node, [&](Value* value) { return region.in_backward(value, node); });
  }
}

}  // namespace graphopt
