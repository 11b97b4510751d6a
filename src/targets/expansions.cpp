#include "targets/expansions.h"

#include <algorithm>
#include <numbers>

#include "ops/shapes.h"
#include "ops/var.h"

namespace graphopt::targets {
namespace {

using ops::Var;

TensorType result_type(const Call& call) { return infer(call).at(0).value(); }

Arg memory_format(const char* name) { return Tag{Tag::Kind::MemoryFormat, name}; }

// Views a row-major tensor whose dims were put in `order` with its dims as they were.
Value* unpermuted(Builder& builder, Value* value, const DimOrder& order) {
  if (std::ranges::is_sorted(order)) return value;
  DimOrder inverse(order.size());
  for (int place = 0; place < std::ssize(order); ++place) inverse[order[place]] = place;
  return builder.call("aten.permute", {value, inverse});
}

DimOrder plainest_order(const TensorType& type) {
  return is_dense(type, row_major(type.rank())) ? row_major(type.rank())
                                                : memory_order(type.sizes, type.strides);
}

Value* copy(Builder& builder, const Call& call) {
  const TensorType type = result_type(call);
  if (!is_dense(type)) return nullptr;
  const auto copied = [&](const Var& source, const char* format) {
    if (source.dtype() == type.dtype)
      return source("aten.clone", {}, {{"memory_format", memory_format(format)}});
    return source("aten._to_copy", {},
                  {{"dtype", type.dtype}, {"memory_format", memory_format(format)}});
  };
  const Var self(builder, call.value("self"));
  const DimOrder order = plainest_order(type);
  if (std::ranges::is_sorted(order)) return copied(self, "contiguous_format");
  if ((type.rank() == 4 || type.rank() == 5) && is_dense(type, channels_last(type.rank())))
    return copied(self, type.rank() == 4 ? "channels_last" : "channels_last_3d");
  return unpermuted(builder, copied(self("aten.permute", {order}), "contiguous_format"), order);
}

Value* full(Builder& builder, const Call& call) {
  const TensorType type = result_type(call);
  if (!is_dense(type)) return nullptr;
  const DimOrder order = plainest_order(type);
  Shape sizes;
  for (const int dim : order) sizes.push_back(type.sizes[dim]);
  return unpermuted(
      builder, builder.call("aten.full", {sizes, call.arg("fill_value")}, {{"dtype", type.dtype}}),
      order);
}

Value* matmul(Builder& builder, const Call& call) {
  const Var a(builder, call.value("a"));
  const Var product = a(a.type().rank() == 2 ? "aten.mm" : "aten.bmm", {call.arg("b")});
  return call.has("addend") ? product + call.arg("addend") : product;
}

Value* one_hot(Builder& builder, const Call& call) {
  const Var wide = Var(builder, call.value("self"))("aten.expand", {result_type(call).sizes});
  return wide.where(equals(wide.positions(call.dim("dim", wide.type().rank())), call.arg("index")),
                    0);
}

Value* as_view(Builder& builder, const Call& call) {
  return builder.call("aten.view", {call.arg("self"), result_type(call).sizes});
}

Value* as_permutation(Builder& builder, const Call& call) {
  const int rank = call.type("self").rank();
  DimOrder order = row_major(rank);
  if (rank > 1) {
    std::swap(order[call.has("dim0") ? call.dim("dim0", rank) : 0],
              order[call.has("dim1") ? call.dim("dim1", rank) : 1]);
  }
  return builder.call("aten.permute", {call.arg("self"), order});
}

Value* masked_fill(Builder& builder, const Call& call) {
  const Var self(builder, call.value("self"));
  const Arg& value = call.arg("value");
  const Var fill =
      value.is<Value*>() ? self.with(call.value("value")).to(self.dtype()) : self.scalar(value);
  return fill.where(self.with(call.value("mask")), self);
}

// Its operands are those of an activation: the input or the output, and in backward a gradient.
using Formula = Var (*)(const Var& x, const Var& gradient, const Call&);

template <Formula kFormula>
Value* activation(Builder& builder, const Call& call) {
  const char* name = call.has("self") ? "self" : "output";
  if (!is_float(call.type(name).dtype)) return nullptr;
  const Var x = Var::widened(builder, call, name);
  return kFormula(x, Var::widened(builder, call, "grad_output"), call).to(result_type(call).dtype);
}

Var one_plus(const Var& x) { return x + Arg(1); }
Var one_minus(const Var& x) { return one_plus(-x); }

Var relu(const Var& x, const Var& /*gradient*/, const Call& /*call*/) {
  return x("aten.clamp", {0});
}

Var threshold_backward(const Var& x, const Var& gradient, const Call& call) {
  return gradient.scalar(0).where(x("aten.le.Scalar", {call.arg("threshold")}), gradient);
}

Var leaky_relu(const Var& x, const Var& gradient, const Call& call) {
  const Var passed = gradient.is_present() ? gradient : x;
  return passed.where(x("aten.gt.Scalar", {0}), passed * call.arg("negative_slope"));
}

Var sigmoid(const Var& x, const Var& gradient, const Call& /*call*/) {
  if (gradient.is_present()) return gradient * one_minus(x) * x;
  return one_plus((-x)("aten.exp"))("aten.reciprocal");
}

Var tanh_backward(const Var& x, const Var& gradient, const Call& /*call*/) {
  return gradient * one_minus(square(x));
}

Var silu(const Var& x, const Var& gradient, const Call& /*call*/) {
  const Var gate = x("aten.sigmoid");
  return gradient.is_present() ? gradient * gate * one_plus(x * one_minus(gate)) : x * gate;
}

Var gelu(const Var& x, const Var& gradient, const Call& call) {
  constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const bool approximates = call.arg("approximate").as<std::string>() == "tanh";
  const Var curve = approximates ? ((x + square(x) * x * kCubic) * kScale)("aten.tanh")
                                 : (x * (std::numbers::sqrt2 / 2))("aten.erf");
  const Var gate = one_plus(curve) * 0.5;
  if (!gradient.is_present()) return x * gate;
  const Var slope = approximates ? one_minus(square(curve)) * one_plus(square(x) * (3 * kCubic))
                                 : (square(x) * -0.5)("aten.exp");
  return gradient * (gate + x * slope * (kScale / 2));
}

}  // namespace

const Expansion* find_expansion(const Op& op) {
  static const std::map<std::string_view, Expansion> expansions = {
      {"graphopt.copy", {copy, true}},
      {"graphopt.full", {full, true}},
      {"graphopt.matmul", {matmul}},
      {"graphopt.one_hot", {one_hot}},
      {"aten._unsafe_view", {as_view, true}},
      {"aten.alias", {as_view, true}},
      {"aten.detach", {as_view, true}},
      {"aten.squeeze", {as_view, true}},
      {"aten.unsqueeze", {as_view, true}},
      {"aten.t", {as_permutation, true}},
      {"aten.transpose", {as_permutation, true}},
      {"aten.masked_fill", {masked_fill}},
      {"aten.gelu", {activation<gelu>}},
      {"aten.gelu_backward", {activation<gelu>}},
      {"aten.leaky_relu", {activation<leaky_relu>}},
      {"aten.leaky_relu_backward", {activation<leaky_relu>}},
      {"aten.relu", {activation<relu>}},
      {"aten.threshold_backward", {activation<threshold_backward>}},
      {"aten.sigmoid", {activation<sigmoid>}},
      {"aten.sigmoid_backward", {activation<sigmoid>}},
      {"aten.silu", {activation<silu>}},
      {"aten.silu_backward", {activation<silu>}},
      {"aten.tanh_backward", {activation<tanh_backward>}},
  };
  const auto found = expansions.find(std::string_view(op.name()).substr(0, op.name().rfind('.')));
  return found != expansions.end() && op.lower ? &found->second : nullptr;
}

}  // namespace graphopt::targets
