// Applies rules at sites, to both graphs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rules/match/site.h"
#include "rules/rewrite/gradient_flow.h"
#include "rules/rewrite/retyping.h"

namespace graphopt::rules {

struct Rewrite {
  Site site;
  std::vector<Value*> replacements;  // one for each output, unless the rule replaces nothing
  std::vector<Node*> added;
  std::vector<Node*> sunk;  // what is left of the match, and now runs in backward
};

class Rewriter {
 public:
  // `is_differentiated_outside` is for a branch, whose backward is a graph of its own.
  Rewriter(Graph& graph, bool is_differentiated_outside)
      : graph_(graph), is_differentiated_outside_(is_differentiated_outside), retyper_(graph) {}

  // It must come before the first rewrite of a graph that has a backward.
  void trace_gradients();
  // Once other passes have run, the flow no longer holds.
  void forget_gradients() { flow_.reset(); }
  // False only if it is certain that no gradient passes through the node.
  [[nodiscard]] bool may_differentiate(const Node& node) const;
  [[nodiscard]] const GradientFlow* flow() const { return flow_ ? &*flow_ : nullptr; }
  Retyper& retyper() { return retyper_; }

  // See Objection. With `asks_shape_functions`, an op that refuses its operands is one too.
  std::string object_to(Site& site, bool asks_shape_functions);
  std::string object_to_cycle(const Site& site);

  // Rewrites forward. The sites of a group are applied in order, and then committed together.
  const Rewrite& apply(Site site);

  struct Commit {
    std::vector<Rewrite> rewrites;
    std::vector<Node*> derived;  // the new nodes of backward, other than those of the rules' lines
  };
  // Brings backward up to date, and checks the types of both graphs.
  Commit commit();

 private:
  void build(Rewrite& rewrite);
  void route_gradients(Rewrite& rewrite);
  void replace(const Rewrite& rewrite);
  std::vector<Node*> move_uses(const Rewrite& rewrite, Value* from, Value* to);
  void retire(Rewrite& rewrite);
  std::vector<Node*> update_backward();

  Graph& graph_;
  bool is_differentiated_outside_;
  Retyper retyper_;
  std::optional<GradientFlow> flow_;

  // Since the last commit.
  std::vector<Rewrite> rewrites_;
  std::vector<Node*> garbage_;
  // A replacement whose backward is not derived has a new type, so backward keeps the old types.
  bool keeps_old_types_ = false;
};

}  // namespace graphopt::rules
