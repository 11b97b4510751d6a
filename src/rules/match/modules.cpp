#include "rules/match/modules.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>

#include "rules/match/checks.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using NodeSet = std::unordered_set<const Node*>;

std::vector<Value*> outputs_of(const Graph& graph, const std::vector<Node*>& nodes,
                               const NodeSet& inside) {
  const auto is_outside = [&](const Node* user) {
    return user->phase == Phase::Forward && !inside.contains(user);
  };
  const auto leaves_forward = [&](int exit) { return graph.exits()[exit].phase == Phase::Forward; };
  std::vector<Value*> outputs;
  for (const Node* node : nodes) {
    std::ranges::copy_if(node->results(), std::back_inserter(outputs), [&](const Value* result) {
      return result != nullptr && (std::ranges::any_of(result->users(), is_outside) ||
                                   std::ranges::any_of(result->exits(), leaves_forward));
    });
  }
  return outputs;
}

// From left to right, if the outputs are written as formulas.
std::vector<Value*> inputs_of(const std::vector<Value*>& outputs, const NodeSet& inside) {
  std::vector<Value*> inputs;
  std::unordered_set<const Value*> seen;
  std::vector<Value*> stack(outputs.rbegin(), outputs.rend());
  while (!stack.empty()) {
    Value* value = stack.back();
    stack.pop_back();
    if (!seen.insert(value).second) continue;
    if (inside.contains(value->producer())) {
      std::ranges::copy(std::views::reverse(value->producer()->operands()),
                        std::back_inserter(stack));
    } else if (value->kind() != Value::Kind::Constant) {
      inputs.push_back(value);
    }
  }
  return inputs;
}

// The name that the module has for a parameter or a buffer, if it is the module's own.
std::optional<std::string> state_name(const Graph& graph, const Value& value,
                                      const std::string& path) {
  if (value.kind() != Value::Kind::Input) return std::nullopt;
  const Input& input = graph.inputs()[value.index()];
  if (input.role == Input::Role::Argument) return std::nullopt;
  if (path.empty()) return input.label;
  if (input.label.starts_with(path + ".")) return input.label.substr(path.size() + 1);
  return std::nullopt;
}

std::string list_values(const std::vector<Value*>& values) {
  const auto spell = [](const Value* value) {
    return fmt::format("{}: {}", value->name(), value->type());
  };
  return fmt::format("({})", fmt::join(values | std::views::transform(spell), ", "));
}

}  // namespace

bool matches_glob(std::string_view glob, std::string_view name) {
  // reached[i] says whether the glob so far can end after i letters.
  std::vector<bool> reached(name.size() + 1);
  for (size_t i = 0; i <= name.size(); ++i) reached[i] = i == 0 || name[i - 1] == '.';
  for (size_t at = 0; at < glob.size(); ++at) {
    if (glob[at] == '*') {
      const bool crosses_dots = glob.substr(at).starts_with("**");
      for (size_t i = 0; i < name.size(); ++i) {
        if (reached[i] && (crosses_dots || name[i] != '.')) reached[i + 1] = true;
      }
      continue;
    }
    for (size_t i = name.size(); i > 0; --i) reached[i] = reached[i - 1] && name[i - 1] == glob[at];
    reached[0] = false;
  }
  return reached.back();
}

ModuleSelection::ModuleSelection(const Graph& graph, const Rule& rule)
    : graph_(graph), selects_all_(rule.modules.empty()) {
  if (selects_all_) return;
  for (const Module& module : graph.modules) {
    const int around = module.parent < 0 ? -1 : outermost_[module.parent];
    const bool is_selected = std::ranges::any_of(rule.modules, [&](const ModuleSelector& selector) {
      return matches_glob(selector.glob, selector.is_class ? module.class_name : module.path);
    });
    outermost_.push_back(around < 0 && is_selected ? static_cast<int>(outermost_.size()) : around);
  }
}

std::vector<ModuleSelection::Region> ModuleSelection::regions() const {
  std::map<int, std::vector<Node*>> nodes;
  for (Node* node : graph_.nodes()) {
    if (node->phase == Phase::Forward && contains(*node))
      nodes[outermost_[node->origin.module]].push_back(node);
  }
  std::vector<Region> regions;
  for (auto& [module, members] : nodes) regions.push_back({module, std::move(members)});
  return regions;
}

std::variant<Site, Miss> match_region(const Rule& rule, const ModuleSelection::Region& region) {
  Site site{.rule = &rule, .bindings = Bindings(rule.variables.size()), .nodes = region.nodes};
  const Graph& graph = region.nodes.front()->call().graph();
  std::erase_if(site.nodes, [](const Node* node) {
    return node->is_erased() || node->phase != Phase::Forward;
  });
  const NodeSet inside(site.nodes.begin(), site.nodes.end());
  site.outputs = outputs_of(graph, site.nodes, inside);

  std::vector<Value*> arguments;
  std::map<std::string, Value*> state;
  for (Value* input : inputs_of(site.outputs, inside)) {
    if (const auto name = state_name(graph, *input, graph.modules[region.module].path)) {
      state[*name] = input;
    } else {
      arguments.push_back(input);
    }
  }
  const auto miss = [&](const std::string& what) {
    return Miss{0,
                fmt::format("{}; it takes {}, holds {}, and gives {}", what, list_values(arguments),
                            fmt::format("({})", fmt::join(std::views::keys(state), ", ")),
                            list_values(site.outputs))};
  };

  const Expr& call = *rule.patterns[0];
  // A weight that is tied to another module's has only that module's name for it.
  const auto is_tied = [&](const Value* value) {
    return state_name(graph, *value, "").has_value();
  };
  const bool lacks_weight =
      std::ranges::count(call.keywords, "weight") > 0 && !state.contains("weight");
  if (lacks_weight && arguments.size() > call.positional_count() &&
      std::ranges::count_if(arguments, is_tied) == 1) {
    state["weight"] = *std::ranges::find_if(arguments, is_tied);
    std::erase(arguments, state["weight"]);
  }
  if (arguments.size() > call.positional_count())
    return miss("the module has more inputs than the rule");
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const Expr& variable = *call.operands[i];
    Value* value = i < arguments.size() ? arguments[i] : nullptr;
    if (i >= call.positional_count()) {
      const auto found = state.find(call.keywords[i - call.positional_count()]);
      if (found != state.end()) value = found->second;
    }
    if (value == nullptr && !rule.variables[variable.slot].is_optional) {
      return miss(fmt::format("the module has nothing for '{}'", variable.name));
    }
    site.bindings[variable.slot] = value;
  }
  // The replacement would compute without a bias or an adapter that the rule does not know of.
  for (const std::string& name : std::views::keys(state)) {
    if (!rule.replacements.empty() && std::ranges::count(call.keywords, name) == 0)
      return miss(fmt::format("the rule does not take the module's '{}'", name));
  }
  if (site.outputs.empty()) return miss("the module has no outputs");
  if (std::optional<Miss> failed = complete(site, {}, true)) return *std::move(failed);
  return site;
}

}  // namespace graphopt::rules
