// Activation functions, each beside its gradient.
#include <numbers>

#include "ops/pointwise.h"

namespace graphopt::ops {
namespace {

using X = const Elements&;

constexpr double kInverseSqrt2 = std::numbers::sqrt2 / 2;
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Expr sigmoid(const Expr& x) { return 1.0 / (1.0 + exp(-x)); }
Expr softplus(const Expr& x) { return apply(Primitive::Log1p, {exp(x)}); }
Expr normal_cdf(const Expr& x) { return 0.5 * (1.0 + apply(Primitive::Erf, {x * kInverseSqrt2})); }
Expr gelu_tanh(const Expr& x) { return tanh(kGeluScale * (x + kGeluCubic * (x * x * x))); }

Expr between(const Expr& x, const ExprOperand& low, const ExprOperand& high) {
  return binary(Primitive::Min, binary(Primitive::Max, x, low), high);
}

bool approximates(X x) {
  const auto& name = x.call.arg("approximate").as<std::string>();
  if (name != "none" && name != "tanh") fail("'{}' is not an approximation of gelu", name);
  return name == "tanh";
}

Expr gelu(X x) {
  return x[0] * (approximates(x) ? 0.5 * (1.0 + gelu_tanh(x[0])) : normal_cdf(x[0]));
}

Expr gelu_backward(X operands) {
  const Expr& x = operands[1];
  if (!approximates(operands)) {
    return operands[0] * (normal_cdf(x) + x * (exp(x * x * -0.5) * (kGeluScale / 2)));
  }
  const Expr t = gelu_tanh(x);
  const Expr inner_slope = kGeluScale * (1.0 + 3 * kGeluCubic * (x * x));
  return operands[0] * (0.5 * (1.0 + t) + 0.5 * x * (1.0 - t * t) * inner_slope);
}

Expr elu_backward(X x) {
  const Expr negative_scale = x[1] * x[2];
  const Expr slope =
      x.call.flag("is_result") ? x[4] + negative_scale : negative_scale * exp(x[4] * x[3]);
  return x[0] * select(x[4] <= 0.0, x[3] * slope, x[2]);
}

}  // namespace

void define_activations(OpTable& table) {
  const auto on_floats = [&](std::string_view schema, Formula formula) {
    define(table, {schema}, pointwise({.formula = std::move(formula), .accepts = is_float}));
  };
  const auto on_numbers = [&](std::string_view schema, Formula formula) {
    define(table, {schema}, pointwise({.formula = std::move(formula)}));
  };

  on_numbers("relu(Tensor self)", [](X x) { return choose(x[0] < 0.0, 0.0, x[0]); });
  on_numbers("threshold(Tensor self, Scalar threshold, Scalar value)",
             [](X x) { return select(x[0] <= x[1], x[2], x[0]); });
  on_numbers("threshold_backward(Tensor grad_output, Tensor self, Scalar threshold)",
             [](X x) { return choose(x[1] <= x[2], 0.0, x[0]); });
  on_numbers("hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1)",
             [](X x) { return between(x[0], x[1], x[2]); });
  on_floats("hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, Scalar max_val)",
            [](X x) { return choose((x[1] <= x[2]) | (x[1] >= x[3]), 0.0, x[0]); });
  on_floats("leaky_relu(Tensor self, Scalar negative_slope=0.01)",
            [](X x) { return select(x[0] > 0.0, x[0], x[0] * x[1]); });
  on_floats(
      "leaky_relu_backward(Tensor grad_output, Tensor self, Scalar negative_slope, bool "
      "self_is_result)",
      [](X x) { return select(x[1] > 0.0, x[0], x[0] * x[2]); });

  define(table, {"sigmoid(Tensor self)"},
         pointwise({Result::Float, [](X x) { return sigmoid(x[0]); }}));
  on_floats("sigmoid_backward(Tensor grad_output, Tensor output)",
            [](X x) { return x[0] * (1.0 - x[1]) * x[1]; });
  on_floats("tanh_backward(Tensor grad_output, Tensor output)",
            [](X x) { return x[0] * (1.0 - x[1] * x[1]); });
  on_floats("gelu(Tensor self, *, str approximate='none')", gelu);
  on_floats("gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none')",
            gelu_backward);
  on_floats("silu(Tensor self)", [](X x) { return x[0] * sigmoid(x[0]); });
  on_floats("silu_backward(Tensor grad_output, Tensor self)", [](X x) {
    const Expr gate = sigmoid(x[1]);
    return x[0] * gate * (1.0 + x[1] * (1.0 - gate));
  });
  on_floats("mish(Tensor self)", [](X x) { return x[0] * tanh(softplus(x[0])); });
  on_floats("mish_backward(Tensor grad_output, Tensor self)", [](X x) {
    const Expr t = tanh(softplus(x[1]));
    return x[0] * (t + x[1] * sigmoid(x[1]) * (1.0 - t * t));
  });
  on_floats("softplus(Tensor self, Scalar beta=1, Scalar threshold=20)",
            [](X x) { return select(x[0] * x[1] > x[2], x[0], softplus(x[0] * x[1]) / x[1]); });
  on_floats("softplus_backward(Tensor grad_output, Tensor self, Scalar beta, Scalar threshold)",
            [](X x) { return select(x[1] * x[2] > x[3], x[0], x[0] * sigmoid(x[1] * x[2])); });
  on_floats("elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1)", [](X x) {
    return select(x[0] <= 0.0, apply(Primitive::Expm1, {x[0] * x[3]}) * (x[1] * x[2]), x[0] * x[2]);
  });
  on_floats(
      "elu_backward(Tensor grad_output, Scalar alpha, Scalar scale, Scalar input_scale, "
      "bool is_result, Tensor self_or_result)",
      elu_backward);
  on_floats("hardsigmoid(Tensor self)", [](X x) { return between(x[0] + 3.0, 0.0, 6.0) / 6.0; });
  on_floats("hardsigmoid_backward(Tensor grad_output, Tensor self)",
            [](X x) { return choose((x[1] > -3.0) & (x[1] < 3.0), x[0] / 6.0, 0.0); });
  on_floats("hardswish(Tensor self)",
            [](X x) { return x[0] * between(x[0] + 3.0, 0.0, 6.0) / 6.0; });
  on_floats("hardswish_backward(Tensor grad_output, Tensor self)", [](X x) {
    return choose(x[1] <= -3.0, 0.0, select(x[1] < 3.0, x[0] * (x[1] / 3.0 + 0.5), x[0]));
  });
  on_floats("_prelu_kernel(Tensor self, Tensor weight)",
            [](X x) { return select(x[0] > 0.0, x[0], x[0] * x[1]); });
}

}  // namespace graphopt::ops
