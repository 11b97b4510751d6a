// Ops whose result is a formula of their broadcast operands.
#pragma once

#include "ops/registry.h"

namespace graphopt::ops {

// One element of each Tensor and Scalar argument, in the schema's order and the dtype that the op
// computes in. A "condition" or a "mask" stays bool, and None is null.
struct Elements {
  Lowering* lowering;  // null when the formula becomes ATen ops, which do their own checks
  const Call& call;
  DType common;  // that the operands promote to, before a half type is widened
  std::vector<Expr> values;

  const Expr& operator[](size_t index) const { return values[index]; }
  [[nodiscard]] DType dtype() const {
    return values.back() ? values.back()->dtype : values.front()->dtype;
  }
  // With the precision of the common dtype.
  [[nodiscard]] Expr rounded(const Expr& value) const {
    return cast(cast(value, common), value->dtype);
  }
  // A float argument.
  [[nodiscard]] Expr real(std::string_view name) const {
    return constant(call.real(name), dtype());
  }
};

using Formula = std::function<Expr(const Elements&)>;

// The result's dtype, given the one that the operands promote to.
enum class Result : uint8_t {
  Promoted,
  Float,  // integers become the default dtype
  Bool,
  First,  // that of the first operand, whatever the others are
};

struct Pointwise {
  Result result = Result::Promoted;
  Formula formula;
  bool commutative = false;
  // Whether a number or a 0-dim tensor keeps its precision after a half tensor, as in a product.
  bool exact_numbers = false;
  // The dtypes that the formula is for, if not all. Others are left to libtorch.
  bool (*accepts)(DType) = nullptr;
  std::function<Value*(const Node&)> simplify;
};

Op pointwise(Pointwise definition);

// The value of `name` if it has the node's result type, or null; for Op::simplify.
Value* if_same_type(const Node& node, std::string_view name);

}  // namespace graphopt::ops
