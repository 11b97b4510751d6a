#include "rules/rewrite/editing.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "support/format.h"

namespace graphopt::rules {
namespace {

template <class Visitor>
void for_each_user(const Node& node, const Visitor& visitor) {
  for (const Value* result : node.results()) {
    if (result != nullptr) std::ranges::for_each(result->users(), visitor);
  }
}

bool leaves_forward(const Graph& graph, const Node& node) {
  return std::ranges::any_of(node.results(), [&](const Value* result) {
    return result != nullptr && std::ranges::any_of(result->exits(), [&](int exit) {
             return graph.exits()[exit].phase == Phase::Forward;
           });
  });
}

}  // namespace

void redirect(Node& user, Value* from, Value* to) {
  std::vector<Arg> args = user.args();
  for (Arg& arg : args)
    arg = arg.map_values([&](Value* value) { return value == from ? to : value; });
  user.call().graph().set_args(user, std::move(args));
}

std::vector<Node*> users_of(const Value& value) {
  std::vector<Node*> users = value.users();
  std::unordered_set<const Node*> seen;
  std::erase_if(users, [&](const Node* user) { return !seen.insert(user).second; });
  return users;
}

void sort_by_position(Graph& graph, std::vector<Node*>& nodes) {
  std::ranges::sort(nodes, [&](const Node* a, const Node* b) { return graph.precedes(*a, *b); });
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
}

Node* earliest(Graph& graph, std::span<Node* const> nodes) {
  Node* found = nullptr;
  for (Node* node : nodes) {
    if (node != nullptr && (found == nullptr || graph.precedes(*node, *found))) found = node;
  }
  return found;
}

Node* latest(Graph& graph, std::span<Node* const> nodes) {
  Node* found = nullptr;
  for (Node* node : nodes) {
    if (node != nullptr && (found == nullptr || graph.precedes(*found, *node))) found = node;
  }
  return found;
}

std::vector<Node*> dependents_up_to(Graph& graph, std::vector<Node*> nodes, const Node& limit) {
  std::vector<Node*> found;
  std::unordered_set<const Node*> seen;
  while (!nodes.empty()) {
    Node* node = nodes.back();
    nodes.pop_back();
    if (node->is_erased() || graph.precedes(limit, *node) || !seen.insert(node).second) continue;
    found.push_back(node);
    for_each_user(*node, [&](Node* user) { nodes.push_back(user); });
  }
  sort_by_position(graph, found);
  return found;
}

void erase_unused(Graph& graph, std::vector<Node*> nodes) {
  while (!nodes.empty()) {
    Node* node = nodes.back();
    nodes.pop_back();
    if (node == nullptr || node->is_erased() || node->is_used() || node->op().traits.effectful)
      continue;
    for (const Value* operand : node->operands()) nodes.push_back(operand->producer());
    graph.erase(*node);
  }
}

std::vector<Node*> forward_views_of(const Value& value) {
  std::vector<Node*> views;
  const auto add = [&](Node* user) {
    if (user->is_view() && user->phase == Phase::Forward) views.push_back(user);
  };
  std::ranges::for_each(value.users(), add);
  size_t next = 0;
  while (next < views.size()) for_each_user(*views[next++], add);
  return views;
}

std::vector<Node*> sink_to_backward(Graph& graph, std::vector<Node*> nodes) {
  std::erase_if(
      nodes, [](const Node* node) { return node->is_erased() || node->phase != Phase::Forward; });
  sort_by_position(graph, nodes);
  std::vector<Node*> sunk;
  for (Node* node : std::views::reverse(nodes)) {
    bool stays = !node->is_pure() || !node->is_used() || leaves_forward(graph, *node);
    for_each_user(*node, [&](const Node* user) { stays = stays || user->phase == Phase::Forward; });
    if (stays) continue;
    node->phase = Phase::Backward;
    sunk.push_back(node);
  }
  // They wait for their first user, so that their results do not take memory any sooner.
  const std::unordered_set<const Node*> moving(sunk.begin(), sunk.end());
  std::vector<Node*> users;
  for (const Node* node : sunk) {
    for_each_user(*node,
                  [&](Node* user) { users.push_back(moving.contains(user) ? nullptr : user); });
  }
  Node* first_user = earliest(graph, users);
  for (Node* node : std::views::reverse(sunk)) graph.move(*node, first_user);
  return sunk;
}

void repeat_views_in_backward(Graph& graph, Value& value) {
  const std::vector<Node*> views = forward_views_of(value);
  std::vector<Node*> readers;
  for (const Node* view : views) {
    for_each_user(*view, [&](Node* user) {
      readers.push_back(user->phase == Phase::Backward ? user : nullptr);
    });
  }
  Node* first_reader = earliest(graph, readers);
  if (first_reader == nullptr) return;
  std::unordered_map<Value*, Value*> repeated = {{&value, &value}};
  std::vector<Node*> added;
  for (const Node* view : views) {
    std::vector<Arg> args = view->args();
    args[0] = repeated.at(args[0].as<Value*>());
    Node* twin = added.emplace_back(graph.insert(first_reader, view->op(), std::move(args),
                                                 view->result_types(), Phase::Backward));
    twin->origin = view->origin;
    twin->has_recorded_types = view->has_recorded_types;
    for (Value* result : view->results()) {
      repeated[result] = twin->result(result->index());
      repeated[result]->set_name(result->name());
      for (Node* user : users_of(*result)) {
        if (user->phase == Phase::Backward) redirect(*user, result, repeated[result]);
      }
    }
  }
  added.insert(added.end(), views.begin(), views.end());
  erase_unused(graph, std::move(added));
}

void sort_graph(Graph& graph) {
  enum class Mark : uint8_t { New, Open, Placed };
  std::vector<Node*> stack = graph.nodes();
  std::ranges::stable_sort(stack, {}, &Node::phase);
  std::ranges::reverse(stack);
  std::unordered_map<const Node*, Mark> marks;
  while (!stack.empty()) {
    Node* node = stack.back();
    const Mark mark =
        std::exchange(marks[node], marks[node] == Mark::New ? Mark::Open : Mark::Placed);
    if (mark != Mark::New) {
      if (mark == Mark::Open) graph.move(*node, nullptr);
      stack.pop_back();
      continue;
    }
    for (const Value* operand : node->operands()) {
      Node* producer = operand->producer();
      if (producer == nullptr) continue;
      if (marks[producer] == Mark::Open) fail("{} depends on its own result", describe(*producer));
      if (marks[producer] == Mark::New) stack.push_back(producer);
    }
  }
}

}  // namespace graphopt::rules
