#include "targets/draw_keys.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ops/random.h"
#include "targets/queries.h"

namespace graphopt::targets {
namespace {

bool generates_draws(Graph& graph, const Target& target) {
  return std::ranges::all_of(ops::drawing_ops(), [&](std::string_view name) {
    const Op& op = graph.ops().get(name);
    const auto keeps = [&](const std::string& kept) { return names(kept, op); };
    return generates(target, op) && std::ranges::none_of(graph.keep, keeps);
  });
}

std::unordered_set<const Node*> needed_by_forward(const Graph& graph) {
  std::unordered_set<const Node*> needed;
  for (const Exit& exit : graph.exits()) {
    if (exit.phase == Phase::Forward) needed.insert(exit.value->producer());
  }
  const std::vector<Node*> nodes = graph.nodes();
  for (const Node* node : std::views::reverse(nodes)) {
    const bool has_effect = node->phase == Phase::Forward && node->op().traits.effectful;
    if (!has_effect && !needed.contains(node)) continue;
    for (const Value* operand : node->operands()) needed.insert(operand->producer());
  }
  return needed;
}

// A recorded type may spell its sizes in another form than inference does.
Value* as_recorded(Builder& builder, Value* value, const TensorType& type) {
  if (value->type() != type) value = builder.copy_as(value, type);
  if (value->type() != type) value->producer()->has_recorded_types = true;
  value->set_type(type);
  return value;
}

void replace_site(Graph& graph, Node& site, Value* keys, int64_t number) {
  Builder builder(site);
  Value* key = builder.call("aten.select.int", {keys, 0, number});
  const std::vector<Value*> draws = ops::draw_from_key(builder, site.call(), key);
  for (Value* result : site.results()) {
    Value* replacement = draws.at(result->index());
    // A key may stay a view, unless the caller gets it.
    if (replacement != key || !result->exits().empty())
      replacement = as_recorded(builder, replacement, result->type());
    replacement->set_name(result->name());
    graph.replace_uses(result, replacement);
  }
  graph.erase(site);
}

// `sites` may hold nulls and erased nodes, which use up a key like the others.
void give_keys_in(Phase phase, Graph& graph, const std::vector<Node*>& sites) {
  std::string device;
  for (const Node* site : sites) {
    if (site != nullptr && (device.empty() || device == "cpu"))
      device = site->result()->type().device;
  }
  if (device.empty()) return;
  const std::vector<Node*> nodes = graph.nodes();
  const auto first = std::ranges::find(nodes, phase, &Node::phase);
  Builder builder(graph, first == nodes.end() ? nullptr : *first, phase, {});
  builder.set_device(device);
  Value* keys = builder.call("graphopt.random_keys", {std::ssize(sites)});
  for (int64_t number = 0; number < std::ssize(sites); ++number) {
    Node* site = sites[number];
    if (site != nullptr && !site->is_erased() && ops::can_draw_from_key(*site))
      replace_site(graph, *site, keys, number);
  }
}

}  // namespace

DrawSites::DrawSites(const Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (ops::can_draw_from_key(*node)) sites_[static_cast<size_t>(node->phase)].push_back(node);
  }
  // PyTorch drops a draw that only backward needs from a graph without one, so those come last.
  std::vector<Node*>& forward = sites_[static_cast<size_t>(Phase::Forward)];
  if (forward.size() < 2) return;
  const std::unordered_set<const Node*> needed = needed_by_forward(graph);
  std::ranges::stable_partition(forward, [&](const Node* site) { return needed.contains(site); });
}

void DrawSites::follow(const std::vector<Node*>& matched, const std::vector<Node*>& added) {
  if (std::ranges::all_of(matched, &Node::is_pure)) return;
  for (std::vector<Node*>& sites : sites_) {
    auto next = added.begin();
    for (Node*& site : sites) {
      if (site == nullptr || !site->is_erased() || std::ranges::count(matched, site) == 0) continue;
      next = std::find_if(next, added.end(), [&](const Node* node) {
        return node->phase == site->phase && ops::can_draw_from_key(*node);
      });
      site = next == added.end() ? nullptr : *next++;
    }
  }
}

void DrawSites::give_keys(Graph& graph, const Target& target) const {
  if (!generates_draws(graph, target)) return;
  const DrawSites present(graph);
  for (const Phase phase : {Phase::Forward, Phase::Backward}) {
    std::vector<Node*> sites = sites_[static_cast<size_t>(phase)];
    const std::unordered_set<const Node*> numbered(sites.begin(), sites.end());
    // The draws that rules and passes have added come last.
    for (Node* site : present.sites_[static_cast<size_t>(phase)]) {
      if (!numbered.contains(site)) sites.push_back(site);
    }
    give_keys_in(phase, graph, sites);
  }
}

}  // namespace graphopt::targets
