#pragma once

#include <string_view>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

/// The types that an op's own rule gives a call. Throws an UnsupportedError if there is none.
Types infer(const Call& call);

/// Adds nodes at one place in a graph, and infers their types.
class Builder {
 public:
  /// Adds to the end.
  Builder(Graph& graph, Phase phase) : graph_(&graph), phase_(phase) {}
  /// Adds before `node`, with its phase, origin and device.
  explicit Builder(Node& node);
  Builder(Graph& graph, Node* before, Phase phase, Origin origin)
      : graph_(&graph), before_(before), phase_(phase), origin_(std::move(origin)) {}

  [[nodiscard]] Graph& graph() const { return *graph_; }
  /// The node that new ones go before; in a decomposition, the one that is being replaced.
  [[nodiscard]] Node* position() const { return before_; }

  /// Where ops without operands make their tensors, unless they are told.
  void set_device(std::string device) { device_ = std::move(device); }

  Node* add(const Op& op, std::vector<Arg> args, Keywords keywords = {});
  Node* add(std::string_view op, std::vector<Arg> args, Keywords keywords = {});
  /// With types that PyTorch recorded, which are not checked. `args` are bound to the schema.
  Node* add_typed(const Op& op, std::vector<Arg> args, const Types& recorded);
  /// The first result of a new node.
  Value* call(std::string_view op, std::vector<Arg> args, Keywords keywords = {});

  /// A copy of `value` with the dtype, sizes and strides of `type`.
  Value* copy_as(Value* value, const TensorType& type);
  /// A view with the given sizes, of a copy if the strides allow no other.
  Value* reshape(Value* value, const Shape& sizes);

  /// Every node added so far.
  [[nodiscard]] const std::vector<Node*>& added() const { return added_; }

 private:
  Graph* graph_;
  Node* before_ = nullptr;
  Phase phase_;
  Origin origin_;
  std::string device_ = "cpu";
  std::vector<Node*> added_;
};

/// How a node's recorded types compare with what inference gives.
enum class Agreement : uint8_t { Equal, Differs, NotInferred };

/// Adds a node whose types were recorded elsewhere. A dtype or a size that contradicts inference is
/// an InputError. Where only the strides or the form of an expression differ, the record wins.
std::pair<Node*, Agreement> add_recorded(Graph& graph, const Op& op, std::vector<Arg> args,
                                         const Types& recorded, Phase phase);

/// Checks the graph's structure, and each node's types against inference. Throws an InputError.
void verify(Graph& graph);

}  // namespace graphopt
