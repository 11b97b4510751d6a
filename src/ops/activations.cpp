// Activation functions, each beside its gradient.
#include <numbers>

#include "ops/expansion.h"
#include "ops/pointwise.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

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

using Values = std::vector<Value*>;

// The half of "self" that passes, and the sigmoid of the half that gates it.
std::pair<Var, Var> glu_halves(Builder& builder, const Call& call) {
  const Var self = Var::widened(builder, call, "self");
  const int dim = call.dim("dim", self.type().rank());
  const Sym half = floordiv(self.sizes()[dim], 2);
  return {self("aten.slice.Tensor", {dim, 0, half}),
          self("aten.slice.Tensor", {dim, half})("aten.sigmoid")};
}

Types infer_glu(const Call& call) {
  const TensorType& self = call.type("self");
  require_rank(self, 1, std::max(self.rank(), 1));
  const int dim = call.dim("dim", self.rank());
  call.require(equal(mod(self.sizes[dim], 2), 0), "an even size");
  if (call.has("grad_output")) return {contiguous_type(self.dtype, self.sizes)};
  return {dense_type(self.dtype, replaced(self.sizes, dim, floordiv(self.sizes[dim], 2)),
                     memory_order(self.sizes, self.strides))};
}

Values decompose_glu(Builder& builder, const Call& call) {
  const auto [passed, gate] = glu_halves(builder, call);
  if (!call.has("grad_output")) return {passed * gate};
  const Var gradient = Var::widened(builder, call, "grad_output");
  const Arg::List halves = {gradient * gate, (gradient * passed)("aten.sigmoid_backward", {gate})};
  return {builder.call("aten.cat", {halves, call.arg("dim")})};
}

// The second result is scratch space for a gradient that needs none here.
Values decompose_log_sigmoid(Builder& builder, const Call& call) {
  const Var self = Var::widened(builder, call, "self");
  const Var small = (-self("aten.abs"))("aten.exp");
  const bool has_buffer = self.type().device == "cpu";
  return {self("aten.clamp_max", {0}) - small("aten.log1p"),
          has_buffer ? small : self("aten.new_empty", {Shape{0}})};
}

// A GPU leaves the buffer empty.
Types infer_log_sigmoid(const Call& call) {
  const TensorType result = elementwise_type(call.type("self"));
  return {result, call.type("self").device == "cpu" ? result : contiguous_type(result.dtype, {0})};
}

Values decompose_prelu_backward(Builder& builder, const Call& call) {
  const Var gradient(builder, call.value("grad_output"));
  const Var self(builder, call.value("self"));
  const Var is_positive = self("aten.gt.Scalar", {0});
  return {gradient.where(is_positive, gradient * call.arg("weight")),
          self.scalar(0).where(is_positive, gradient * self)};
}

std::function<Types(const Call&)> results_like_self(size_t count) {
  return [=](const Call& call) { return Types(count, elementwise_type(call.type("self"))); };
}

// Replaces the expansion that follows from the op's formula, which would use rarer ops, such as
// comparisons and `where`. Integers get no expansion.
Op expanding_floats(Op op, Var (*formula)(const Var&)) {
  return expanding(std::move(op), [=](const Operands& x) -> Value* {
    if (!is_float(x.type("self").dtype)) return nullptr;
    return formula(x.wide("self")).to(result_type(x).dtype);
  });
}

std::vector<Requirement> requirements() {
  return {
      {"_prelu_kernel", one_dtype({"self", "weight"})},
      {"hardtanh relu threshold", no_bool({"self"})},
      {"threshold", fit_the_result({"value"})},
      {"hardtanh", fit_the_result({"min_val", "max_val"})},
      {"elu celu softplus threshold leaky_relu",
       fit_the_arithmetic(
           {"alpha", "beta", "scale", "input_scale", "threshold", "negative_slope"})},
      {"celu", number_satisfies("alpha", is_not_zero)},
  };
}

}  // namespace

void define_activations(OpTable& table) {
  const auto on_floats = [&](std::string_view schema, Formula formula) {
    define(table, {schema}, pointwise({.formula = std::move(formula), .accepts = is_float}));
  };
  const auto on_numbers = [&](std::string_view schema, Formula formula) {
    define(table, {schema}, pointwise({.formula = std::move(formula)}));
  };

  define(table, {"relu(Tensor self)"},
         expanding_floats(pointwise({.formula = [](X x) { return choose(x[0] < 0.0, 0.0, x[0]); }}),
                          [](const Var& x) { return x("aten.clamp", {0}); }));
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
         expanding_floats(
             pointwise({Result::Float, [](X x) { return sigmoid(x[0]); }}),
             [](const Var& x) { return ((-x)("aten.exp") + Arg(1))("aten.reciprocal"); }));
  on_floats("sigmoid_backward(Tensor grad_output, Tensor output)",
            [](X x) { return x[0] * (1.0 - x[1]) * x[1]; });
  on_floats("tanh_backward(Tensor grad_output, Tensor output)",
            [](X x) { return x[0] * (1.0 - x[1] * x[1]); });
  on_floats("gelu(Tensor self, *, str approximate='none')", gelu);
  on_floats("gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none')",
            gelu_backward);
  define(table, {"silu(Tensor self)"},
         expanding_floats(
             pointwise({.formula = [](X x) { return x[0] * sigmoid(x[0]); }, .accepts = is_float}),
             [](const Var& x) { return x * x("aten.sigmoid"); }));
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
  on_floats("celu(Tensor self, Scalar alpha=1.0)", [](X x) {
    return select(x[0] <= 0.0, apply(Primitive::Expm1, {x[0] / x[1]}) * x[1], x[0]);
  });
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
  define(table,
         {"_prelu_kernel_backward(Tensor grad_output, Tensor self, Tensor weight) -> (Tensor, "
          "Tensor)"},
         {.infer = results_like_self(2),
          .covers = first_is_float,
          .decompose = decompose_prelu_backward});
  define(table,
         {"glu(Tensor self, int dim=-1)", "glu_backward(Tensor grad_output, Tensor self, int dim)"},
         {.infer = infer_glu, .covers = first_is_float, .decompose = decompose_glu});
  define(
      table, {"log_sigmoid_forward(Tensor self) -> (Tensor output, Tensor buffer)"},
      {.infer = infer_log_sigmoid, .covers = first_is_float, .decompose = decompose_log_sigmoid});
  define(table, {"log_sigmoid_backward(Tensor grad_output, Tensor self, Tensor buffer)"},
         {.infer = results_like_self(1),
          .covers = first_is_float,
          .decompose = [](Builder& builder, const Call& call) -> Values {
            return {(-Var::widened(builder, call, "self"))("aten.sigmoid") *
                    Var::widened(builder, call, "grad_output")};
          }});
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
