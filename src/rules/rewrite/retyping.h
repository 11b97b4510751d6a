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
  std::vector<Node*> queue_;
  std::map<int, std::shared_ptr<const Cause>> changed_exits_;
  std::vector<FirstExit> first_exits_;
};

}  // namespace graphopt::rules
