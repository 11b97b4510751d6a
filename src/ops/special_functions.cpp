// The less common elementwise functions.
#include <limits>
#include <numbers>

#include "ops/pointwise.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {
namespace {

using P = Primitive;
using X = const Elements&;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

void define_real(OpTable& table, std::string_view schema, Formula formula,
                 Result result = Result::Promoted) {
  define(table, {schema},
         pointwise({.result = result, .formula = std::move(formula), .accepts = is_float}));
}

// Zero where the factor is, unless `y` is NaN.
Expr times_logarithm(const Expr& factor, const Expr& y, Primitive logarithm) {
  return choose((factor == 0.0) & ~is_nan(y), 0.0, factor * apply(logarithm, {y}));
}

Expr log_add_exp(X x) {
  const Expr larger = binary(P::Max, x[0], x[1]);
  return select(abs(larger) == kInfinity, larger,
                larger + apply(P::Log1p, {exp(-abs(x[0] - x[1]))}));
}

Expr logit(X x) {
  const bool clamps = x.call.has("eps") && x.call.real("eps").example() >= 0;
  const Expr p = clamps ? select(x[0] < x.real("eps"), x.real("eps"),
                                 binary(P::Min, x[0], 1.0 - x.real("eps")))
                        : x[0];
  return log(p / (1.0 - p));
}

Expr ignoring_nan(X x, Primitive extreme) {
  return select(is_nan(x[0]), x[1], select(is_nan(x[1]), x[0], apply(extreme, x.values)));
}

std::vector<Requirement> requirements() {
  return {
      {"hardshrink softshrink", fit_the_result({"lambd"})},
      {"softshrink", number_satisfies("lambd", is_not_negative)},
  };
}

}  // namespace

void define_special_functions(OpTable& table) {
  define_real(table, "hardshrink(Tensor self, Scalar lambd=0.5)", [](X x) {
    return choose(abs(x[0]) <= cast(cast(x[1], x.call.type("self").dtype), x.dtype()), 0.0, x[0]);
  });
  define_real(table, "softshrink(Tensor self, Scalar lambd=0.5)", [](X x) {
    return choose(abs(x[0]) <= x[1], 0.0, x[0] - apply(P::Copysign, {x[1], x[0]}));
  });
  for (const char* schema :
       {"hardshrink_backward(Tensor grad_out, Tensor self, Scalar lambd)",
        "softshrink_backward(Tensor grad_output, Tensor self, Scalar lambd)"}) {
    define_real(table, schema, [](X x) {
      return choose(abs(x[1]) <= cast(cast(x[2], x.call.type("self").dtype), x.dtype()), 0.0, x[0]);
    });
  }
  define_real(
      table, "xlogy.Tensor(Tensor self, Tensor other)",
      [](X x) { return times_logarithm(x[0], x[1], P::Log); }, Result::Float);
  define_real(
      table, "special_xlog1py(Tensor self, Tensor other)",
      [](X x) { return times_logarithm(x[0], x[1], P::Log1p); }, Result::Float);
  define_real(table, "logaddexp(Tensor self, Tensor other)", log_add_exp);
  define_real(table, "logit(Tensor self, float? eps=None)", logit, Result::Float);
  define_real(
      table, "sinc(Tensor self)",
      [](X x) {
        const Expr angle = x[0] * std::numbers::pi;
        return choose(x[0] == 0.0, 1.0, apply(P::Sin, {angle}) / angle);
      },
      Result::Float);
  define_real(
      table, "deg2rad(Tensor self)", [](X x) { return x[0] * (std::numbers::pi / 180); },
      Result::Float);
  define_real(
      table, "rad2deg(Tensor self)", [](X x) { return x[0] * (180 / std::numbers::pi); },
      Result::Float);
  define_real(
      table, "signbit(Tensor self)", [](X x) { return binary(P::Copysign, 1.0, x[0]) < 0.0; },
      Result::Bool);
  define_real(table, "isposinf(Tensor self)", [](X x) { return x[0] == kInfinity; }, Result::Bool);
  define_real(table, "isneginf(Tensor self)", [](X x) { return x[0] == -kInfinity; }, Result::Bool);
  define_real(table, "fmax(Tensor self, Tensor other)",
              [](X x) { return ignoring_nan(x, P::Max); });
  define_real(table, "fmin(Tensor self, Tensor other)",
              [](X x) { return ignoring_nan(x, P::Min); });
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
