// Lets the types that a rewrite has changed flow through both graphs.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

// The change that others follow from.
struct Cause {
  std::string rule;
  std::string name;  // of the value before it changed
  const Value* value;
};

class Retyper {
 public:
  explicit Retyper(Graph& graph);

  // The users and exits of `value` were typed when it, or what it replaces, was `before`.
  void changed(Value& value, const TensorType& before, const std::shared_ptr<const Cause>& cause);
  // A node that does not accept its operands is left for a later rewrite to remove.
  void propagate();
  // Throws an InputError for the first such node that is left, or an exit that no longer fits.
  void check();

  // Until they are released, types flow only through forward, and only forward is checked. Backward
  // may be about to be derived again.
  void hold_backward() { is_holding_ = true; }
  void release_backward();
  // While backward is held.
  [[nodiscard]] const std::vector<Node*>& retyped_in_forward() const { return retyped_; }

  // Gives the outputs the strides and the storage that callers had from them at first.
  void restore_outputs();

  // How an error starts, when `node` cannot take what `cause` led to.
  static std::string describe_conflict(const Cause& cause, const Value& operand, const Node& node,
                                       const TensorType& needed);

 private:
  struct Change {
    Value* operand;
    TensorType before;
    std::shared_ptr<const Cause> cause;
  };
  struct Pending {
    std::vector<Change> changes;
    std::string refusal;
  };
  struct FirstExit {
    TensorType type;
    const Value* base;
  };

  void retype(Node& node, std::vector<Change>& changes);

  Graph& graph_;
  std::unordered_map<Node*, Pending> pending_;
  // What each retyped node needs of the sizes. It counts once its operands have their last types.
  std::vector<std::pair<const Node*, Guard>> guards_;
  std::vector<Node*> queue_;
  bool is_holding_ = false;
  std::vector<Node*> held_;
  std::vector<Node*> retyped_;
  std::map<int, std::shared_ptr<const Cause>> changed_exits_;
  std::vector<FirstExit> first_exits_;
};

}  // namespace graphopt::rules
