// Which backward values are the gradients of which forward values.
//
// Autograd gives each differentiable op a sequence number, runs their derivatives from the last to
// the first, and adds up what arrives for a tensor in that order. So a tensor's gradient can be
// taken apart, one addition at a time, into a part for each use of the tensor. Each part is checked
// against the number of the op that it should come from, and where one differs nothing is known.
#pragma once

#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

class GradientFlow {
 public:
  using Region = std::unordered_set<const Node*>;

  // A tap is an alias that stands in backward for just this part, so that it can be redirected.
  struct Part {
    const Node* use;  // null for the tangent of an output
    Node* tap;
  };

  // Adds the taps to a graph that no rule has changed yet.
  explicit GradientFlow(Graph& graph);

  [[nodiscard]] bool is_known(const Value& value) const;
  // In the order in which they are added up.
  [[nodiscard]] const std::vector<Part>& parts(const Value& value) const;
  // The tap of their sum, which the derivative of the value's producer reads; or null.
  [[nodiscard]] Node* total(const Value& value) const;
  void drop_part(const Value& value, const Node* tap);

  // `nodes`, with all that the rewrites among them have replaced, since those share a derivative.
  // Nothing if they hold only some of a rewrite's nodes.
  [[nodiscard]] std::optional<Region> region(const std::vector<Node*>& nodes) const;

  [[nodiscard]] bool is_rewritten(const Node& node) const { return rewrites_.contains(&node); }

  // What a rewrite in forward does to the flow.
  void merge(const std::vector<Node*>& replaced, const std::vector<Node*>& added);
  void transfer(const Value& from, const Value& to, const std::vector<Node*>& replaced);
  void forget(const Value& value) { unknown_.insert(&value); }

 private:
  class Analysis;

  std::unordered_map<const Value*, std::vector<Part>> parts_;
  std::unordered_map<const Value*, Node*> totals_;
  std::unordered_set<const Value*> unknown_;
  std::unordered_map<const Node*, std::shared_ptr<const Region>> rewrites_;
};

}  // namespace graphopt::rules
