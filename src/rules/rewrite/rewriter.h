// Applies a rule at one site, to both graphs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"
#include "rules/rewrite/retyping.h"

namespace graphopt::rules {

struct Rewrite {
  std::vector<Value*> replacements;  // one for each output, unless the rule only packs
  std::vector<Node*> added;
  bool replaced_backward = false;
  int64_t recomputed = 0;  // nodes, other than views, that moved to backward
};

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph), retyper_(graph) {}

  // Rules with a backward half need this, before the first rewrite.
  void trace_gradients() { flow_.emplace(graph_); }
  [[nodiscard]] const GradientFlow* flow() const { return flow_ ? &*flow_ : nullptr; }
  Retyper& retyper() { return retyper_; }

  // See Objection.
  std::string object_to(const Site& site);
  // The new types flow, but conflicts wait for Retyper::check.
  Rewrite apply(Site site);

 private:
  void replace(const Site& site, Rewrite& rewrite);
  std::vector<Node*> move_uses(const Site& site, Value* from, Value* to, const Rewrite& rewrite);
  void retire(const Site& site, std::vector<Node*> garbage, Rewrite& rewrite);

  Graph& graph_;
  Retyper retyper_;
  std::optional<GradientFlow> flow_;
};

}  // namespace graphopt::rules
