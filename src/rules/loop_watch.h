// Notices rules that never stop rewriting their own results.
#pragma once

#include <memory>
#include <unordered_map>

#include "rules/rewrite/rewriter.h"

namespace graphopt::rules {

class LoopWatch {
 public:
  explicit LoopWatch(const Graph& graph);

  // Throws an InputError that names the rules.
  void follow(const Rewrite& rewrite);

 private:
  // Which rules, one after another, led to a node.
  struct Lineage {
    int length = 0;
    const Rule* rule = nullptr;
    std::shared_ptr<const Lineage> before;
  };

  const Graph& graph_;
  size_t most_nodes_;
  std::unordered_map<const Node*, std::shared_ptr<const Lineage>> lineages_;
};

}  // namespace graphopt::rules
