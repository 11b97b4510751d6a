// Reorders each phase so that the nodes that a collective neither needs nor feeds lie between its
// start and its wait_tensor. Collectives start in the order that they had, and no node crosses one
// that is impure or writes to an input.
#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "graphopt/passes.h"
#include "ir/writes.h"
#include "ops/collectives.h"

namespace graphopt {
namespace {

class Scheduler {
 public:
  explicit Scheduler(Graph& graph) : graph_(graph) {}

  void add(Node& node) {
    if (ops::runs_until_waited_for(node)) return start(node);
    const bool finishes = ops::finishes_collective(node);
    if (!finishes && (!node.is_pure() || is_write_to_input(graph_, node))) {
      flush();
      return place(node);
    }
    if (!finishes && !needs_a_wait(node)) return independent_.push_back(&node);
    waiting_.push_back(&node);
    is_waiting_.insert(&node);
  }

  void flush() {
    release_waiting();
    for (Node* node : std::exchange(independent_, {})) place(*node);
  }

 private:
  void place(Node& node) { graph_.move(node, nullptr); }

  [[nodiscard]] bool needs_a_wait(const Node& node) const {
    return std::ranges::any_of(node.operands(), [&](const Value* operand) {
      return is_waiting_.contains(operand->producer());
    });
  }

  // The independent nodes run, the waits follow, and what depends on those is free to move.
  void release_waiting() {
    if (waiting_.empty()) return;
    for (Node* node : std::exchange(independent_, {})) place(*node);
    for (Node* node : std::exchange(waiting_, {})) {
      ops::finishes_collective(*node) ? place(*node) : independent_.push_back(node);
    }
    is_waiting_.clear();
  }

  void start(Node& collective) {
    if (needs_a_wait(collective)) release_waiting();
    std::unordered_set<const Node*> needed;
    const auto need_operands = [&](const Node& node) {
      for (const Value* operand : node.operands()) needed.insert(operand->producer());
    };
    need_operands(collective);
    for (const Node* node : std::views::reverse(independent_)) {
      if (needed.contains(node)) need_operands(*node);
    }
    for (Node* node : std::exchange(independent_, {}))
      needed.contains(node) ? place(*node) : independent_.push_back(node);
    place(collective);
  }

  Graph& graph_;
  // Neither list has been placed yet. `waiting_` has the waits, and all that depends on them.
  std::vector<Node*> independent_;
  std::vector<Node*> waiting_;
  std::unordered_set<const Node*> is_waiting_;
};

// Tracing waits for each collective, and so may the model.
void remove_second_waits(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (!ops::is_wait(*node)) continue;
    Value* operand = node->operands()[0];
    if (operand->producer() == nullptr || !ops::is_wait(*operand->producer()) ||
        !operand->exits().empty() || operand->phase() != node->phase)
      continue;
    graph.replace_uses(node->result(), operand);
    graph.erase(*node);
  }
}

}  // namespace

void overlap_collectives(Graph& graph) {
  remove_second_waits(graph);
  const std::vector<Node*> nodes = graph.nodes();
  for (const Phase phase : {Phase::Forward, Phase::Backward}) {
    Scheduler scheduler(graph);
    for (Node* node : nodes) {
      if (node->phase == phase) scheduler.add(*node);
    }
    scheduler.flush();
  }
}

}  // namespace graphopt
