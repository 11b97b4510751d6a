// The derivative of one node: its op's own, or else the formula that libtorch's autograd has.
#pragma once

#include <vector>

#include "graphopt/builder.h"

namespace graphopt::autodiff {

// Whether a tensor of this dtype can have a gradient.
bool is_differentiable(DType dtype);

// False if no gradient of the node's results reaches its operands, as with detach or zeros_like.
bool passes_gradient(const Node& node);

// Whether it is a custom op whose derivative nobody has stated. Asking does not load libtorch.
bool is_opaque(const Op& op);

// A gradient with the operand's sizes and dtype, or null, for each operand.
// Throws an UnsupportedError if the derivative is not known.
std::vector<Value*> derive(Builder& builder, const Derivation& derivation);

// Casts a gradient to the dtype and the device of `type`, as autograd does.
Value* cast_like(Builder& builder, Value* gradient, const TensorType& type);
Value* zeros_of(Builder& builder, const TensorType& type);

}  // namespace graphopt::autodiff
