// Elementwise arithmetic, comparison and logic.
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/checks.h"
#include "ops/pointwise.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {
namespace {

using P = Primitive;
using X = const Elements&;

bool is_number(DType dtype) { return dtype != DType::Bool; }
bool is_exact(DType dtype) { return !is_float(dtype); }

Formula primitive(Primitive primitive) {
  return [=](X x) { return apply(primitive, x.values); };
}

void define_unary(OpTable& table, std::string_view name, Pointwise definition) {
  define(table, {fmt::format("{}(Tensor self)", name)}, pointwise(std::move(definition)));
}

// The .Tensor and .Scalar overloads.
void define_binary(OpTable& table, std::string_view name, const Pointwise& definition,
                   std::string_view more = "") {
  define(table,
         {fmt::format("{}.Tensor(Tensor self, Tensor other{}{})", name, more.empty() ? "" : ", *",
                      more)},
         pointwise(definition));
  Pointwise with_scalar = definition;
  with_scalar.commutative = false;
  define(table, {fmt::format("{}.Scalar(Tensor self, Scalar other{})", name, more)},
         pointwise(with_scalar));
}

Expr scaled(X x, const Expr& value) {
  return x.call.arg("alpha").is_number(1) ? value : value * x.rounded(x[2]);
}

Expr divide(X x, Primitive division) {
  if (is_float(x.dtype())) {
    if (division != P::TruncDivide) return apply(division, {x[0], x[1]});
    // Eager rounds a half quotient before it truncates, unless the divisor is one number.
    const bool rounds = x.call.arg("other").is<Value*>() && x.call.type("other").rank() > 0;
    return apply(P::Trunc, {rounds ? x.rounded(x[0] / x[1]) : x[0] / x[1]});
  }
  if (x.lowering == nullptr) return apply(division, {x[0], x[1]});
  return apply(division,
               {x[0], x.lowering->required(x[1], x[1] != 0.0, "integer division by zero")});
}

void define_division(OpTable& table) {
  const auto by_one = [](const Node& node) {
    return node.call().arg("other").is_number(1) ? if_same_type(node, "self") : nullptr;
  };
  define_binary(table, "mul",
                {.formula = primitive(P::Multiply),
                 .commutative = true,
                 .exact_numbers = true,
                 .simplify = by_one});
  const Pointwise exact{.result = Result::Float,
                        .formula = primitive(P::Divide),
                        .exact_numbers = true,
                        .simplify = by_one};
  define_binary(table, "div", exact);
  define_binary(table, "true_divide", exact);
  const auto rounding = [](Primitive division) {
    return Pointwise{.formula = [=](X x) { return divide(x, division); },
                     .exact_numbers = division == P::FloorDivide || division == P::TruncDivide,
                     .accepts = is_number};
  };
  define_binary(table, "remainder", rounding(P::Remainder));
  define_binary(table, "fmod", rounding(P::Fmod));
  define(table, {"floor_divide(Tensor self, Tensor other)"}, pointwise(rounding(P::FloorDivide)));

  const auto modes = std::make_shared<const std::map<std::string, Op>>(
      std::map<std::string, Op>{{"", pointwise(exact)},
                                {"floor", pointwise(rounding(P::FloorDivide))},
                                {"trunc", pointwise(rounding(P::TruncDivide))}});
  const auto mode = [modes](const Call& call) -> const Op& {
    const std::string name =
        call.has("rounding_mode") ? call.arg("rounding_mode").as<std::string>() : "";
    if (!modes->contains(name)) fail("'{}' is not a rounding mode", name);
    return modes->at(name);
  };
  define(table,
         {"div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode)",
          "div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode)"},
         {.traits = {.pointwise = true},
          .infer = [=](const Call& call) { return mode(call).infer(call); },
          .covers = [=](const Call& call) { return !mode(call).covers || mode(call).covers(call); },
          .lower = [=](Lowering& lowering,
                       const Node& node) { mode(node.call()).lower(lowering, node); }});
}

// Eager takes the same short cuts, which differ from pow at -0 and -inf.
Expr power(X x) {
  const Arg& exponent = x.call.arg("exponent");
  if (exponent.is_number(0)) return constant(1, x.dtype());
  if (exponent.is_number(1)) return x[0];
  if (exponent.is_number(2)) return x[0] * x[0];
  if (exponent.is_number(3)) return x[0] * x[0] * x[0];
  if (is_float(x.dtype())) {
    if (exponent.is_number(0.5)) return sqrt(x[0]);
    if (exponent.is_number(-0.5)) return 1.0 / sqrt(x[0]);
    if (exponent.is_number(-1)) return 1.0 / x[0];
    if (exponent.is_number(-2)) return 1.0 / (x[0] * x[0]);
  }
  return apply(P::Pow, x.values);
}

Expr sign(const Expr& value) {
  const Expr zero = constant(0, value->dtype);
  return cast(value > zero, value->dtype) - cast(value < zero, value->dtype);
}

Expr is_infinite(const Expr& value) {
  if (!is_float(value->dtype)) return constant(0, DType::Bool);
  return abs(value) == std::numeric_limits<double>::infinity();
}

Expr truth(const Expr& value) { return cast(value, DType::Bool); }

Expr clamp(const Expr& value, const Expr& low, const Expr& high) {
  const Expr raised = low ? binary(P::Max, value, low) : value;
  return high ? binary(P::Min, raised, high) : raised;
}

Expr without_nan(X x) {
  const DType dtype = x.call.type("self").dtype;
  const double largest = finite_range(dtype).second;
  const auto given = [&](const char* name, double otherwise) {
    return x.call.has(name) ? x.real(name) : constant(otherwise, x.dtype());
  };
  const Expr bounded =
      select(is_infinite(x[0]),
             select(x[0] > 0.0, given("posinf", largest), given("neginf", -largest)), x[0]);
  return select(is_nan(x[0]), given("nan", 0), bounded);
}

// Eager reads a value that a tensor holds as a number, and checks that it fits the dtype.
Expr fill_where_masked(X x) {
  const Arg& given = x.call.arg("value");
  if (x.lowering == nullptr || !given.is<Value*>() || x.call.type("value").rank() > 0 ||
      x.common == DType::Bool || promote(x.common, x.call.type("value").dtype) == x.common)
    return select(x[1], x[2], x[0]);
  const Expr value = cast(x.lowering->read(given.as<Value*>(), {}), DType::F64);
  auto [lowest, highest] = finite_range(x.common);
  if (lowest == 0 && is_integer(x.call.type("value").dtype)) lowest = -highest;
  Expr fits = (value >= lowest) & (value <= highest);
  if (is_float(x.common)) fits = fits | is_infinite(value) | is_nan(value);
  const std::string message =
      fmt::format("value cannot be converted to type {} without overflow", x.common);
  return select(x[1], x.lowering->required(x[2], fits, message), x[0]);
}

void define_functions(OpTable& table) {
  for (const P function :
       {P::Sqrt, P::Exp, P::Expm1, P::Log, P::Log1p, P::Tanh, P::Erf, P::Sin, P::Cos, P::Tan,
        P::Asin, P::Acos, P::Atan, P::Sinh, P::Cosh, P::Asinh, P::Acosh, P::Atanh, P::Erfc}) {
    define_unary(table, info(function).name, {Result::Float, primitive(function)});
  }
  for (const P rounding : {P::Floor, P::Ceil, P::Trunc, P::Round}) {
    define_unary(table, info(rounding).name, {.formula = [=](X x) {
                   return is_float(x.dtype()) ? apply(rounding, x.values) : x[0];
                 }});
  }
  define_unary(table, "rsqrt", {Result::Float, [](X x) { return 1.0 / sqrt(x[0]); }});
  define_unary(table, "reciprocal", {Result::Float, [](X x) { return 1.0 / x[0]; }});
  define_unary(table, "log2", {Result::Float, [](X x) { return log(x[0]) / std::numbers::ln2; }});
  define_unary(table, "log10", {Result::Float, [](X x) { return log(x[0]) / std::numbers::ln10; }});
  define_unary(table, "exp2", {Result::Float, [](X x) { return binary(P::Pow, 2.0, x[0]); }});
  define_unary(table, "neg", {.formula = primitive(P::Negate), .accepts = is_number});
  define_unary(table, "abs", {.formula = primitive(P::Abs)});
  for (const char* name : {"sign", "sgn"}) {
    define_unary(table, name, {.formula = [](X x) { return sign(x[0]); }, .accepts = is_number});
  }
  define_unary(
      table, "frac",
      {.formula = [](X x) { return x[0] - apply(P::Trunc, {x[0]}); }, .accepts = is_float});
  define(table,
         {"nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None)"},
         pointwise({.formula = without_nan, .accepts = is_float}));
  define(table, {"atan2(Tensor self, Tensor other)"},
         pointwise({Result::Float, primitive(P::Atan2)}));
  define_binary(table, "copysign", {Result::Float, primitive(P::Copysign)});
  define(table,
         {"pow.Tensor_Scalar(Tensor self, Scalar exponent)",
          "pow.Tensor_Tensor(Tensor self, Tensor exponent)",
          "pow.Scalar(Scalar self, Tensor exponent)"},
         pointwise({.formula = power, .accepts = is_number, .simplify = [](const Node& node) {
                      return node.call().arg("exponent").is_number(1) ? if_same_type(node, "self")
                                                                      : nullptr;
                    }}));
}

void define_logic(OpTable& table) {
  define_binary(table, "eq", {Result::Bool, primitive(P::Equal), true});
  define_binary(table, "ne", {Result::Bool, primitive(P::NotEqual), true});
  define_binary(table, "lt", {Result::Bool, primitive(P::Less)});
  define_binary(table, "le", {Result::Bool, primitive(P::LessEqual)});
  define_binary(table, "gt", {Result::Bool, [](X x) { return x[0] > x[1]; }});
  define_binary(table, "ge", {Result::Bool, [](X x) { return x[0] >= x[1]; }});
  define_unary(table, "isnan", {Result::Bool, [](X x) { return is_nan(x[0]); }});
  define_unary(table, "isinf", {Result::Bool, [](X x) { return is_infinite(x[0]); }});
  define_unary(table, "logical_not", {Result::Bool, [](X x) { return ~truth(x[0]); }});
  define_unary(table, "bitwise_not", {.formula = primitive(P::Not), .accepts = is_exact});
  for (const auto& [name, function] : {std::pair("and", P::And), {"or", P::Or}, {"xor", P::Xor}}) {
    define_binary(table, fmt::format("bitwise_{}", name),
                  {.formula = primitive(function), .commutative = true, .accepts = is_exact});
    define(table, {fmt::format("logical_{}(Tensor self, Tensor other)", name)},
           pointwise({Result::Bool,
                      [=](X x) { return apply(function, {truth(x[0]), truth(x[1])}); }, true}));
  }
  for (const auto& [side, shift] : {std::pair("left", P::ShiftLeft), {"right", P::ShiftRight}}) {
    const Pointwise definition{.formula = primitive(shift), .accepts = is_integer};
    define_binary(table, fmt::format("__{}shift__", side[0]), definition);
    define(table,
           {fmt::format("bitwise_{}_shift.Tensor(Tensor self, Tensor other)", side),
            fmt::format("bitwise_{}_shift.Tensor_Scalar(Tensor self, Scalar other)", side)},
           pointwise(definition));
  }
}

Value* expand_masked_fill(Builder& builder, const Call& call) {
  const Var self(builder, call.value("self"));
  const Arg& value = call.arg("value");
  const Var fill =
      value.is<Value*>() ? self.with(call.value("value")).to(self.dtype()) : self.scalar(value);
  return fill.where(self.with(call.value("mask")), self);
}

void define_choices(OpTable& table) {
  define(table, {"where.self(Tensor condition, Tensor self, Tensor other)"},
         pointwise({.formula = [](X x) { return select(x[0], x[1], x[2]); }}));
  Op masked_fill = pointwise({Result::First, fill_where_masked});
  masked_fill.expand = expand_masked_fill;
  masked_fill.infer = [elementwise = masked_fill.infer](const Call& call) -> Types {
    const TensorType type = elementwise(call).at(0).value();
    return {contiguous_type(type.dtype, type.sizes)};
  };
  define(table,
         {"masked_fill.Scalar(Tensor self, Tensor mask, Scalar value)",
          "masked_fill.Tensor(Tensor self, Tensor mask, Tensor value)"},
         masked_fill);
  define(table, {"maximum(Tensor self, Tensor other)"},
         pointwise({.formula = primitive(P::Max), .commutative = true}));
  define(table, {"minimum(Tensor self, Tensor other)"},
         pointwise({.formula = primitive(P::Min), .commutative = true}));
  define(table,
         {"clamp(Tensor self, Scalar? min=None, Scalar? max=None)",
          "clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None)"},
         pointwise({.formula = [](X x) { return clamp(x[0], x[1], x[2]); }}));
  define(table, {"clamp_min(Tensor self, Scalar min)", "clamp_min.Tensor(Tensor self, Tensor min)"},
         pointwise({.formula = primitive(P::Max)}));
  define(table, {"clamp_max(Tensor self, Scalar max)", "clamp_max.Tensor(Tensor self, Tensor max)"},
         pointwise({.formula = primitive(P::Min)}));
}

bool has_fitting_alpha(const Call& call) {
  const Arg& alpha = call.arg("alpha");
  if (alpha.is<Sym>() && alpha.is_number(1)) return true;
  const DType dtype = result_dtype_of(call);
  return number_fits(alpha, dtype) && (is_float(dtype) || !alpha.is<Real>()) &&
         (dtype == DType::Bool || !alpha.is<bool>());
}

bool has_valid_exponent(const Call& call) {
  const Arg& exponent = call.arg("exponent");
  return !exponent.is<Sym>() || is_float(result_dtype_of(call)) ||
         exponent.as<Sym>().example() >= 0;
}

bool has_valid_lerp_weight(const Call& call) {
  return rank_within("weight", 0, 0)(call) || one_dtype({"self", "weight"})(call);
}

// PyTorch wraps a negative bound on an unsigned tensor around up to 2.14, and does not from 2.15.
bool has_bounds_in_range(const Call& call) {
  const auto may_be_negative = [&](const char* name) {
    return call.arg(name).is<Sym>() && !always(less_equal(0, call.sym(name)));
  };
  return result_dtype_of(call) != DType::U8 || !(may_be_negative("min") || may_be_negative("max"));
}

std::vector<Requirement> requirements() {
  return {
      {"lerp", one_dtype({"self", "end"})},
      {"lerp", has_valid_lerp_weight},
      {"addcmul", no_bool({"self"})},
      {"masked_fill", dtype_among({"mask"}, {DType::Bool})},
      {"where", dtype_among({"condition"}, {DType::Bool, DType::U8})},
      {"sub rsub", no_bool({"self", "other"})},
      {"abs ceil floor round trunc", no_bool({"self"})},
      {"add sub rsub", has_fitting_alpha},
      {"masked_fill", fit_the_result({"value"})},
      {"clamp clamp_min clamp_max", fit_the_result({"min", "max"})},
      {"clamp clamp_min clamp_max", has_bounds_in_range},
      {"pow", fit_the_result({"exponent"})},
      {"pow", has_valid_exponent},
      {"addcmul addcdiv lerp", fit_the_arithmetic({"value", "weight"})},
      {"clamp", [](const Call& call) { return call.has("min") || call.has("max"); }},
      {"masked_fill", rank_within("value", 0, 0)},
  };
}

}  // namespace

void define_arithmetic(OpTable& table) {
  // Adding a floating-point zero is not nothing: it turns -0 into 0.
  const auto exact_zero = [](const Node& node) {
    const bool is_nothing =
        node.call().arg("other").is_number(0) && !is_float(node.result()->type().dtype);
    return is_nothing ? if_same_type(node, "self") : nullptr;
  };
  constexpr std::string_view kAlpha = ", Scalar alpha=1";
  define_binary(table, "add",
                {.formula = [](X x) { return x[0] + scaled(x, x[1]); },
                 .commutative = true,
                 .simplify = exact_zero},
                kAlpha);
  define_binary(table, "sub",
                {.formula = [](X x) { return x[0] - scaled(x, x[1]); },
                 .accepts = is_number,
                 .simplify = exact_zero},
                kAlpha);
  define_binary(table, "rsub",
                {.formula = [](X x) { return x[1] - scaled(x, x[0]); }, .accepts = is_number},
                kAlpha);
  define(table, {"addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1)"},
         pointwise({.formula = [](X x) { return x[0] + x[3] * x[1] * x[2]; }}));
  define(table, {"prims::fma(Tensor a, Tensor b, Tensor c)"},
         pointwise({.formula = [](X x) { return x[0] * x[1] + x[2]; }}));
  define(
      table, {"addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1)"},
      pointwise({.formula = [](X x) { return x[0] + x[3] * x[1] / x[2]; }, .accepts = is_float}));
  // Measuring from the nearer end makes weights 0 and 1 exact.
  const Formula lerp = [](X x) {
    return select(abs(x[2]) < 0.5, x[0] + x[2] * (x[1] - x[0]),
                  x[1] - (x[1] - x[0]) * (1.0 - x[2]));
  };
  define(table,
         {"lerp.Scalar(Tensor self, Tensor end, Scalar weight)",
          "lerp.Tensor(Tensor self, Tensor end, Tensor weight)"},
         pointwise({.formula = lerp, .accepts = is_float}));
  define_division(table);
  define_functions(table);
  define_logic(table);
  define_choices(table);
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
