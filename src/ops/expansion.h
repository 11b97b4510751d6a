// Helpers for an op's expansion: its spelling in more basic ATen ops, for a target that lacks it.
#pragma once

#include <string>
#include <vector>

#include "ops/formula.h"

namespace graphopt::ops {

// `op`, with `formula` as its expansion. A formula takes the call's Operands, and returns what the
// function of an Expansion does.
template <class Build>
Op expanding(Op op, Build formula, Expansion::Fit fit = Expansion::Fit::Elements) {
  auto build = [formula = std::move(formula)](Builder& builder, const Call& call) {
    return formula(Operands(builder, call));
  };
  op.expand = {std::move(build), fit};
  return op;
}

// As `expanding`, for a formula whose results have the op's own strides and aliasing.
template <class Build>
Op expanding_exactly(Op op, Build formula) {
  return expanding(std::move(op), std::move(formula), Expansion::Fit::Exact);
}

// `op`, which expands into the op named `other` with the same arguments.
Op expanding_into(Op op, const std::string& other);

// The type of the call's first result.
TensorType result_type(const Call& call);

// Zeros with the sizes and the dtype of the call's first result.
Var zeros_like_result(const Operands& x);

// The order of a dense type's dims in memory. Row-major wins if dims of size 1 allow several.
DimOrder plainest_order(const TensorType& type);

// Undoes `permute(order)`.
Value* unpermuted(Builder& builder, Value* value, const DimOrder& order);

}  // namespace graphopt::ops
