// Which backward values are the gradients of which forward values, and edits of that.
//
// A value's gradient is a sum with one part for each use of the value. Taps, which are aliases in
// backward, mark each part and each sum, so that a rewrite can add and drop parts.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graphopt/builder.h"
#include "rules/rewrite/editing.h"

namespace graphopt::rules {

class GradientFlow {
 public:
  using Region = std::unordered_set<const Node*>;

  struct Part {
    const Node* use;  // null for the tangent of an output
    Node* tap;
  };

  // What `settle` and the edits before it have done to backward.
  struct Changes {
    std::vector<Node*> added;
    std::vector<Node*> garbage;  // what may now be unused
    // The new operand of each sum's tap, with the type that the old one had.
    std::vector<std::pair<Value*, TensorType>> fed;
  };

  // Adds the taps to a graph that no rule has changed yet.
  explicit GradientFlow(Graph& graph);

  // Whether the value's parts are known, and backward still just adds them up.
  [[nodiscard]] bool is_known(const Value& value) const;
  // Whether it is certain that the value depends on no input that has a gradient.
  [[nodiscard]] bool is_constant(const Value& value) const;
  // In the order in which they are added up.
  [[nodiscard]] const std::vector<Part>& parts(const Value& value) const;
  // The tap of their sum, which the derivative of the value's producer reads; or null.
  [[nodiscard]] Node* total(const Value& value) const;
  // The backward nodes that differentiate the node, unless it is in a block.
  [[nodiscard]] std::vector<Node*> derivative(const Node& node) const;

  // A block is a rewrite's nodes, which have one derivative between them.
  [[nodiscard]] bool is_in_block(const Node& node) const { return blocks_.contains(&node); }
  // `nodes`, with all of the blocks that they are in. Nothing if they hold only a part of one.
  [[nodiscard]] std::optional<Region> region(const std::vector<Node*>& nodes) const;

  // Makes the results of new forward nodes known, so far without parts.
  void adopt(const std::vector<Node*>& nodes);
  void make_block(const std::vector<Node*>& nodes);
  // Gives the node a sequence number of its own, for the derivative that it is about to get.
  void renumber(Node& node) { node.origin.sequence = next_sequence_++; }
  void set_derivative(const Node& node, const std::vector<Node*>& derivative);

  // `to` has the same value as `from`, and the derivative that `from` had.
  void hand_over(const Value& from, const Value& to);
  // Moves the parts, other than those from uses in `staying`.
  void move_parts(const Value& from, const Value& to, const Region& staying);
  void add_part(const Value& value, const Node& use, Value* gradient);
  // Adds the parts up, as a tensor like `type`, for a new derivative to read. Null without any.
  Value* gather(const Value& value, const TensorType& type);
  // A builder for backward nodes that read these values, of which one at least is not null.
  [[nodiscard]] Builder builder_after(const std::vector<Value*>& values, Origin origin) const;

  // Whether all that the node's derivative takes and gives is known.
  [[nodiscard]] bool can_drop_derivative(const Node& node) const;
  void drop_derivative(const Node& node);
  // Drops the derivatives to which edits have left no gradient, and so on towards the inputs.
  // `is_awaited` says which values are about to get a part.
  void prune(const std::function<bool(const Value&)>& is_awaited);
  // Rebuilds each sum whose parts have changed.
  Changes settle();

 private:
  class Analysis;

  void mark_edited(const Value& value);
  [[nodiscard]] bool is_plain_sum(const Value& value) const;
  Node* add_tap(Value* value, int64_t sequence);
  Value* sum(const Value& value, const TensorType& type);
  [[nodiscard]] std::vector<const Node*> unit_of(const Node& node) const;

  Graph& graph_;
  std::unordered_map<const Value*, std::vector<Part>> parts_;
  std::unordered_map<const Value*, Node*> totals_;
  std::unordered_map<const Node*, std::vector<const Value*>> receivers_;  // of each use's parts
  std::unordered_map<int64_t, std::vector<Node*>> derivatives_;           // by sequence number
  int64_t next_sequence_ = 0;
  std::unordered_map<const Node*, std::shared_ptr<const Region>> blocks_;
  std::vector<bool> is_known_;     // by value; false beyond its end
  std::vector<bool> is_constant_;  // likewise

  std::vector<const Value*> edited_;
  std::unordered_set<const Value*> is_edited_;
  Changes changes_;
};

}  // namespace graphopt::rules
