// The calls of modules that a rule selects, and the regions of the graph that they made.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "rules/match/site.h"

namespace graphopt::rules {

// Whether `glob` matches the last components of a dotted name. '*' stays within a component, and
// '**' does not.
bool matches_glob(std::string_view glob, std::string_view name);

class ModuleSelection {
 public:
  ModuleSelection(const Graph& graph, const Rule& rule);

  // Whether the node is inside a selected module, or the rule selects none.
  [[nodiscard]] bool contains(const Node& node) const {
    return selects_all_ || (node.origin.module >= 0 && outermost_[node.origin.module] >= 0);
  }

  struct Region {
    int module;
    std::vector<Node*> nodes;  // in forward
  };
  // One for each call of a selected module that is not inside another.
  [[nodiscard]] std::vector<Region> regions() const;

 private:
  const Graph& graph_;
  bool selects_all_;
  std::vector<int> outermost_;  // the selected module around each module, or -1
};

}  // namespace graphopt::rules
