// Repeats forward nodes in backward, each just before the first node that needs it.
#pragma once

#include <functional>
#include <unordered_map>

#include "graphopt/graph.h"

namespace graphopt {

// Gives the backward node the values that `replacement` chooses. Null stands for backward's exits.
void replace_operands(Graph& graph, Node* user, const std::function<Value*(Value*)>& replacement);

class Recomputation {
 public:
  // `is_recomputed` is asked about the results of forward nodes. Any other value is saved.
  Recomputation(Graph& graph, std::function<bool(const Value&)> is_recomputed)
      : graph_(graph), is_recomputed_(std::move(is_recomputed)) {}

  // What `user` reads in the place of `value`.
  Value* in_backward(Value* value, Node* user);

 private:
  [[nodiscard]] bool is_pending(const Value* value) const;
  [[nodiscard]] Value* current(Value* value) const;
  void repeat(const Node& original, Node* user);

  Graph& graph_;
  std::function<bool(const Value&)> is_recomputed_;
  std::unordered_map<const Value*, Value*> copies_;
};

// Makes the backward of each checkpointed call recompute that call's values. The results of impure
// nodes, and those that a selective policy saves, stay saved.
void recompute_checkpoints(Graph& graph);

}  // namespace graphopt
