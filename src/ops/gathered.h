#pragma once

#include "ops/registry.h"

namespace graphopt::ops {

// The element of a node's only result at an index.
using ElementRule = std::function<Expr(Lowering&, const Node&, const Index&)>;

// An op that computes each element of its result from a few elements of its operands.
inline Op gathered(const std::function<TensorType(const Call&)>& type, const ElementRule& element,
                   bool places = false) {
  return {.traits = {.pointwise = true, .places = places},
          .infer = [=](const Call& call) { return Types{type(call)}; },
          .lower =
              [=](Lowering& lowering, const Node& node) {
                lowering.define(node.result(), [&lowering, &node, element](const Index& index) {
                  return cast(element(lowering, node, index), node.result()->type().dtype);
                });
              }};
}

inline TensorType like_self(const Call& call) {
  return type_like(call.type("self"), call.type("self").dtype, {});
}

inline Condition in_range(const Sym& index, const Sym& size) {
  return less_equal(0, index) && less(index, size);
}

inline Expr zero_of(const Node& node) { return constant(0, node.result()->type().dtype); }

}  // namespace graphopt::ops
