#include "report/scopes.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "support/format.h"

namespace graphopt::report {
namespace {

constexpr size_t kMostBoxes = 64;

// A node, or a group of them.
struct Item {
  const Node* node = nullptr;
  std::string title;
  std::string kind;
  std::vector<Item> children;
  size_t count = 1;  // of nodes
};

std::string last_name(const std::string& qualified) {
  return qualified.substr(qualified.rfind('.') + 1);
}

std::string op_title(const Node& node) {
  const Op& op = node.op();
  return std::string(op.name_space() == "aten" || op.is_internal() ? op.base_name() : op.family());
}

// A sum of gradients has no module, and is shown with the last of its terms. What backward
// recomputes is shown with its first user, so that the groups follow each other.
std::unordered_map<const Node*, int> modules_of(const std::vector<Node*>& nodes) {
  std::unordered_map<const Node*, int> modules;
  std::set<const Node*> derivatives;
  for (const Node* node : nodes) {
    int& module = modules[node] = node->origin.module;
    for (const Value* operand : node->operands()) {
      if (node->origin.module < 0 && modules.contains(operand->producer()))
        module = modules.at(operand->producer());
      if (operand->kind() == Value::Kind::Tangent || derivatives.contains(operand->producer()))
        derivatives.insert(node);
    }
  }
  for (const Node* user : std::views::reverse(nodes)) {
    for (const Value* operand : user->operands()) {
      const Node* producer = operand->producer();
      if (operand->phase() == Phase::Backward && producer && !derivatives.contains(producer))
        modules[producer] = modules.at(user);
    }
  }
  return modules;
}

std::vector<Item> within_limit(std::vector<Item> items) {
  constexpr size_t kPart = kMostBoxes / 2;
  if (items.size() <= kMostBoxes) return items;
  std::vector<Item> parts;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i % kPart == 0)
      parts.push_back({.title = fmt::format("part {}", parts.size() + 1), .count = 0});
    parts.back().count += items[i].count;
    parts.back().children.push_back(std::move(items[i]));
  }
  return within_limit(std::move(parts));
}

// Between modules, a long run of single nodes would hide the model's outline.
std::vector<Item> with_runs_folded(std::vector<Item> items) {
  constexpr int kLongestRun = 4;
  if (std::ranges::all_of(items, &Item::node)) return items;
  std::vector<Item> folded;
  for (auto first = items.begin(); first != items.end();) {
    const auto end = std::ranges::find(first, items.end(), nullptr, &Item::node);
    if (end - first <= kLongestRun) {
      folded.push_back(std::move(*first++));
      continue;
    }
    folded.push_back({.title = op_title(*first->node) + " to " + op_title(*end[-1].node),
                      .children = within_limit({first, end}),
                      .count = static_cast<size_t>(end - first)});
    first = end;
  }
  return folded;
}

class Grouper {
 public:
  Grouper(const Graph& graph, const std::vector<Node*>& nodes) : graph_(graph) {
    const auto modules = modules_of(nodes);
    for (const Node* node : nodes) {
      int module = modules.at(node);
      members_[module].emplace_back(node);
      for (; module >= 0 && entered_.insert(module).second; module = graph.modules[module].parent)
        members_[graph.modules[module].parent].emplace_back(module);
    }
  }

  [[nodiscard]] Item group(int module) const {
    Item item{.count = 0};
    if (module >= 0) {
      const Module& own = graph_.modules[module];
      const std::string outer = own.parent >= 0 ? graph_.modules[own.parent].path + "." : "";
      item.title = own.path.starts_with(outer) ? own.path.substr(outer.size()) : own.path;
      item.kind = last_name(own.class_name);
      if (item.title.empty()) item.title = "model";
    }
    if (!members_.contains(module)) return item;
    for (const auto& member : members_.at(module)) {
      const auto* node = std::get_if<const Node*>(&member);
      item.children.push_back(node != nullptr ? Item{*node} : group(std::get<int>(member)));
      item.count += item.children.back().count;
    }
    item.children = within_limit(with_runs_folded(std::move(item.children)));
    return item;
  }

 private:
  const Graph& graph_;
  std::map<int, std::vector<std::variant<const Node*, int>>> members_;  // by module, in order
  std::set<int> entered_;
};

Box box_of(const Node& node) {
  Box box{.node = &node, .title = op_title(node)};
  const auto result =
      std::ranges::find_if(node.results(), [](const Value* x) { return x != nullptr; });
  if (result != node.results().end())
    box.note =
        fmt::format("{}[{}]", (*result)->type().dtype, fmt::join((*result)->type().sizes, ", "));
  return box;
}

// For each node: its box in each scope around it, from the outermost in.
using Trails = std::unordered_map<const Node*, std::vector<std::pair<int, int>>>;

int add_scope(const Item& group, std::vector<Scope>& scopes,
              std::vector<std::pair<int, int>>& trail, Trails& trails) {
  const int index = static_cast<int>(scopes.size());
  scopes.emplace_back();
  for (const Item& item : group.children) {
    trail.emplace_back(index, static_cast<int>(scopes[index].boxes.size()));
    Box box = item.node != nullptr ? box_of(*item.node) : Box{.title = item.title};
    if (item.node != nullptr) {
      trails[item.node] = trail;
    } else {
      box.note = fmt::format("{}{}{} node{}", item.kind, item.kind.empty() ? "" : ", ", item.count,
                             item.count == 1 ? "" : "s");
      box.scope = add_scope(item, scopes, trail, trails);
    }
    scopes[index].boxes.push_back(std::move(box));
    trail.pop_back();
  }
  return index;
}

}  // namespace

int add_scopes(const Graph& graph, Phase phase, std::vector<Scope>& scopes) {
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [&](const Node* node) { return node->phase != phase; });
  std::vector<std::pair<int, int>> trail;
  Trails trails;
  const int root = add_scope(Grouper(graph, nodes).group(-1), scopes, trail, trails);
  std::set<std::tuple<int, int, int>> arrows;
  for (const Node* user : nodes) {
    for (const Value* operand : user->operands()) {
      if (!trails.contains(operand->producer())) continue;
      const auto [from, to] =
          std::ranges::mismatch(trails.at(operand->producer()), trails.at(user));
      if (arrows.emplace(from->first, from->second, to->second).second)
        scopes[from->first].arrows.push_back({from->second, to->second});
    }
  }
  return root;
}

}  // namespace graphopt::report
