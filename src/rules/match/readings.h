// What a value is, apart from how the graph spells it. Nothing here edits the graph.
#pragma once

#include <optional>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

// A value, and those that it is made from by one kind of step, each the operand of the one before.
using Chain = std::vector<Value*>;

// `product` is the node of left @ right + addend, and `nodes` has the views around it too.
struct Product {
  Node* product = nullptr;
  Value* left = nullptr;
  Value* right = nullptr;
  Value* addend = nullptr;
  std::vector<Node*> nodes;
};

// Elements [start, end) of `source` along `dim`, by `step`.
struct Piece {
  Value* source = nullptr;
  int dim = 0;
  Sym start;
  Sym end;
  Sym step = 1;
};

class Reader {
 public:
  // A detach changes no value, but it does change gradients.
  explicit Reader(bool sees_through_detach) : sees_through_detach_(sees_through_detach) {}

  [[nodiscard]] bool sees_through_detach() const { return sees_through_detach_; }

  // The steps keep the elements in row-major order.
  [[nodiscard]] Chain reshapes(Value* value) const;
  // `value` is chain[i].permute(orders[i]).
  [[nodiscard]] Chain permutations(Value* value, std::vector<DimOrder>& orders) const;
  // The earliest value with the same elements at the same indices. Adds the nodes in between.
  Value* origin(Value* value, std::vector<Node*>& nodes) const;
  // Whether the two are one value, or are computed in the same way from the same values. Adds the
  // nodes that compute them from those.
  [[nodiscard]] bool are_equivalent(Value* a, Value* b, std::vector<Node*>& nodes) const {
    return are_equivalent(a, b, kTwinDepth, nodes);
  }

  [[nodiscard]] std::optional<Product> product(Value* value) const;

 private:
  static constexpr int kTwinDepth = 4;

  [[nodiscard]] bool is_identity(const Node& node) const;
  bool are_equivalent(Value* a, Value* b, int depth, std::vector<Node*>& nodes) const;
  bool are_equivalent(const Arg& a, const Arg& b, int depth, std::vector<Node*>& nodes) const;
  Value* matrices(Value* operand, const Shape& sizes, std::vector<Node*>& nodes) const;

  bool sees_through_detach_;
};

std::optional<Piece> read_piece(const Value& value);

// Whether it is a scatter such as slice_scatter, which is what an in-place op on a view ends with.
bool writes_back_view(const Node& node);

// Adds the nodes that lead from chain[end] to the chain's first value.
void add_steps(const Chain& chain, size_t end, std::vector<Node*>& nodes);

// The tensor that a view, a copy or a cast takes.
Value* source_of(const Node& node);

}  // namespace graphopt::rules
