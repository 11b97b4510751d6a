#include "rules/match/modules.h"

#include <algorithm>
#include <map>

namespace graphopt::rules {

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

}  // namespace graphopt::rules
