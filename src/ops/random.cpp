// Random numbers. Each is a function of a key and of the element's position in row-major order, so
// only the drawing of keys is impure.
#include "ops/random.h"

#include <algorithm>
#include <map>
#include <numbers>

#include "ops/checks.h"
#include "ops/expansion.h"
#include "ops/factories.h"
#include "ops/formula.h"
#include "ops/pointwise.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;
using X = const Operands&;

// The draws that make up one element.
class Draws {
 public:
  Draws(Lowering& lowering, Expr key, const TensorType& type, const Index& index)
      : lowering_(lowering),
        key_(std::move(key)),
        position_(linearize(index, type.sizes)),
        step_(type.numel()) {}

  // In [0, 1), with 24 bits.
  Expr next(Primitive generator) {
    const Expr position = lowering_.index_value(position_);
    position_ = position_ + step_;
    return draw(generator, key_, position);
  }

  // `dtype` is f32, or f64, which gets 48 bits.
  Expr uniform(DType dtype) {
    const Expr high = cast(next(Primitive::Draw), dtype);
    return dtype == DType::F64 ? high + cast(next(Primitive::Draw), dtype) * 0x1p-24 : high;
  }

 private:
  Lowering& lowering_;
  Expr key_;
  Sym position_;
  Sym step_;
};

using Distribution = Expr (*)(const Call&, Draws&, DType);

Expr uniform(const Call& /*call*/, Draws& draws, DType dtype) {
  Expr value = draws.uniform(compute_dtype(dtype));
  if (!is_half(dtype)) return value;
  // Rounding to nearest could give 1.
  const double steps = dtype == DType::BF16 ? 0x1p8 : 0x1p11;
  return apply(Primitive::Floor, {value * steps}) / steps;
}

// The Box-Muller transform.
Expr normal(const Call& /*call*/, Draws& draws, DType dtype) {
  const Expr radius = sqrt(-2.0 * log(1.0 - draws.uniform(compute_dtype(dtype))));
  const Expr angle = draws.uniform(compute_dtype(dtype)) * (2 * std::numbers::pi);
  return radius * apply(Primitive::Cos, {angle});
}

// The attention routines make the same comparison.
Expr bernoulli(const Call& call, Draws& draws, DType /*dtype*/) {
  return draws.next(Primitive::QuickDraw) < constant(call.real("p"), DType::F32);
}

// Key `number` of a stream, from the call's seed: three draws of 24 bits, which overlap.
Expr fresh_key(Lowering& lowering, int stream, const Sym& number) {
  const auto piece = [&](int nth) {
    const Expr bits = cast(lowering.random(stream, 3 * number + nth) * 0x1p24, DType::I64);
    return apply(Primitive::ShiftLeft, {bits, integer(20 * nth)});
  };
  return apply(Primitive::Xor, {piece(0), apply(Primitive::Xor, {piece(1), piece(2)})});
}

void lower_keys(Lowering& lowering, const Node& node) {
  const int stream = lowering.new_random_stream();
  lowering.store(lowering.allocate(node.result()), [&](const Index& index) {
    return fresh_key(lowering, stream, index.empty() ? Sym() : index[0]);
  });
}

// An ATen op that was given no key, such as one in a rule that packs saved values, draws its own.
void lower_distribution(Lowering& lowering, const Node& node, Distribution distribution) {
  const bool has_key = node.call().has("key");
  const int stream = has_key ? 0 : lowering.new_random_stream();
  lowering.define(node.result(), [=, &lowering, &node](const Index& index) {
    const TensorType& type = node.result()->type();
    const Expr key =
        has_key ? lowering.read(node.call().value("key"), {}) : fresh_key(lowering, stream, 0);
    Draws draws(lowering, key, type, index);
    return cast(distribution(node.call(), draws, type.dtype), type.dtype);
  });
}

bool has_probability(const Call& call) {
  return call.real("p").example() >= 0 && call.real("p").example() <= 1;
}

Op random_tensor(Distribution distribution, Traits traits) {
  const auto infer = [](const Call& call) {
    if (call.has("key") && (call.type("key").dtype != DType::I64 || call.type("key").rank() != 0))
      fail("a key must be one i64, not {}", call.type("key"));
    return Types{factory_type(call, call.graph().default_dtype)};
  };
  // libtorch refuses a bad probability, and uniform or normal integers.
  const auto covers = [=](const Call& call) {
    return !call.has("generator") &&
           (call.has("p") ? has_probability(call) : is_float(infer(call)[0]->dtype));
  };
  return {.traits = traits,
          .infer = infer,
          .covers = covers,
          .lower = [=](Lowering& lowering, const Node& node) {
            lower_distribution(lowering, node, distribution);
          }};
}

// Draws a tensor of `type` with one of graphopt's distributions.
Var keyed(X x, const char* op, Value* key, const TensorType& type, Keywords keywords = {}) {
  keywords.emplace_back("device", Tag{Tag::Kind::Device, type.device});
  return x.call(op, {key, type.sizes, type.strides, type.dtype}, std::move(keywords));
}

// With a null key, these three draw by ATen's ops.

Var draws_like(X x, const Var& like, bool is_normal, Value* key) {
  if (key == nullptr) return like(is_normal ? "aten.randn_like" : "aten.rand_like");
  TensorType type = type_like(like.type(), like.dtype(), {});
  type.device = like.type().device;
  return keyed(x, is_normal ? "graphopt.normal" : "graphopt.uniform", key, type);
}

Values coin_flips(X x, Value* key) {
  const Var p = x.wide("self");
  const Var flips = draws_like(x, p, false, key)("aten.lt.Tensor", {p}).to(x["self"].dtype());
  return {checked(flips, is_probability(p), "bernoulli needs probabilities from 0 to 1")};
}

Values scaled_normal(X x, Value* key) {
  if (!(x.real("std").example() >= 0))
    fail("the standard deviation must not be negative, and is {}", x.real("std"));
  const Var draws = draws_like(x, x.wide("self"), true, key);
  return {(draws * x.arg("std") + x.arg("mean")).to(x["self"].dtype())};
}

Real share_kept(const Call& dropout) {
  return !dropout.has("train") || dropout.flag("train") ? 1.0 - dropout.real("p") : 1.0;
}

Values dropout(X x, Value* key) {
  const Real keeps = share_kept(x);
  const Var everything = x["input"]("aten.ones_like", {}, {{"dtype", DType::Bool}});
  if (keeps == Real(1.0)) return {x["input"], everything};
  const Var mask = key == nullptr
                       ? everything("aten.bernoulli.p", {keeps})
                       : keyed(x, "graphopt.bernoulli", key, everything.type(), {{"p", keeps}});
  const Real scale = keeps == Real(0.0) ? 0.0 : 1.0 / keeps;
  return {x["input"]("aten.native_dropout_backward", {mask, scale}), mask};
}

using KeyedFormula = std::function<Values(X, Value* key)>;

KeyedFormula renamed(const char* op) {
  return [=](X x, Value* key) -> Values {
    const Keywords settings = x.has("p") ? Keywords{{"p", x.arg("p")}} : Keywords();
    return {keyed(x, op, key, infer(x).at(0).value(), settings)};
  };
}

const std::map<std::string_view, KeyedFormula>& keyed_formulas() {
  static const std::map<std::string_view, KeyedFormula> table = {
      {"aten.bernoulli.default", coin_flips},
      {"aten.bernoulli.p", renamed("graphopt.bernoulli")},
      {"aten.native_dropout.default", dropout},
      {"aten.normal_functional.default", scaled_normal},
      {"aten.rand.default", renamed("graphopt.uniform")},
      {"aten.rand_like.default", renamed("graphopt.uniform")},
      {"aten.randn.default", renamed("graphopt.normal")},
      {"aten.randn_like.default", renamed("graphopt.normal")},
      {"graphopt.random_key.default", [](X /*x*/, Value* key) { return Values{key}; }}};
  return table;
}

Op formula_of_draws(Values (*build)(X, Value* key)) {
  Op op = formulas([=](X x) {
    if (x.has("generator") || !first_is_float(x)) fail("it has no formula for this call");
    return build(x, nullptr);
  });
  op.traits.random = true;
  return op;
}

void define_keyed(OpTable& table) {
  define(table, {"graphopt::random_key(Device? device=None)"},
         {.traits = {.random = true},
          .infer = [](const Call&) { return Types{contiguous_type(DType::I64, {})}; },
          .lower = lower_keys});
  // It stays even if no key is used, so that a call takes a seed whatever has been eliminated.
  define(table, {"graphopt::random_keys(int count, Device? device=None)"},
         {.traits = {.random = true, .effectful = true},
          .infer =
              [](const Call& call) {
                call.require(less(0, call.sym("count")), "a key");
                return Types{contiguous_type(DType::I64, {call.sym("count")})};
              },
          .lower = lower_keys});
  const auto schema = [](std::string_view name, std::string_view settings) {
    return fmt::format(
        "graphopt::{}(Tensor key, SymInt[] size, SymInt[] stride, ScalarType dtype, *, {}Device? "
        "device=None)",
        name, settings);
  };
  // These fuse into their consumers. They lack the pointwise trait so that backward reads what was
  // drawn, which is faster than drawing it again, even for a mask.
  define(table, {schema("uniform", "")}, random_tensor(uniform, {}));
  define(table, {schema("normal", "")}, random_tensor(normal, {}));
  define(table, {schema("bernoulli", "float p, ")}, random_tensor(bernoulli, {}));
}

Var expand_bernoulli(X x) {
  const Var draws = x.call("aten.rand", {x.type("self").sizes}, {{"dtype", DType::F32}});
  return draws("aten.lt.Scalar", {x.arg("p")});
}

}  // namespace

std::vector<std::string_view> drawing_ops() {
  std::vector<std::string_view> names = {"graphopt.random_keys", "graphopt.uniform",
                                         "graphopt.normal", "graphopt.bernoulli"};
  for (const auto& [name, formula] : keyed_formulas()) names.push_back(name);
  return names;
}

bool can_draw_from_key(const Node& node) {
  const Op& op = node.op();
  if (!op.traits.random || node.is_opaque || !keyed_formulas().contains(op.name())) return false;
  const auto computes = [](const Value* v) {
    return v != nullptr && v->type().dtype <= DType::F64;
  };
  if (!std::ranges::all_of(joined(node.operands(), node.results()), computes)) return false;
  const Call call = node.call();
  try {
    static_cast<void>(infer(call));
  } catch (const UnsupportedError&) {
    return false;
  }
  return (!op.covers || op.covers(call)) && !(call.has("input") && share_kept(call) == Real(1.0));
}

Values draw_from_key(Builder& builder, const Call& call, Value* key) {
  return keyed_formulas().at(call.op().name())({builder, call}, key);
}

void define_random(OpTable& table) {
  define_keyed(table);
  define(table, {"bernoulli(Tensor self, *, Generator? generator=None)"},
         formula_of_draws(coin_flips));
  define(
      table,
      {"normal_functional(Tensor self, float mean=0, float std=1, *, Generator? generator=None)"},
      formula_of_draws(scaled_normal));
  constexpr Traits kUnkeyed{.pointwise = true, .random = true};
  for (const auto& [name, distribution] : {std::pair("rand", &uniform), {"randn", &normal}}) {
    const Op op = random_tensor(distribution, kUnkeyed);
    define(table, {fmt::format("{}(SymInt[] size, *, {})", name, kTensorOptions)}, op);
    define(table,
           {fmt::format("{}_like(Tensor self, *, {}, MemoryFormat? memory_format=None)", name,
                        kTensorOptions)},
           expanding(op, [by_sizes = fmt::format("aten.{}", name)](X x) {
             return x.call(by_sizes, {x.type("self").sizes}, {{"dtype", result_type(x).dtype}});
           }));
  }
  define(table, {"bernoulli.p(Tensor self, float p, *, Generator? generator=None)"},
         expanding(random_tensor(bernoulli, kUnkeyed), expand_bernoulli));
  define(table, {"native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"},
         {.traits = {.random = true},
          .infer = [](const Call& call) -> Types {
            const TensorType& input = call.type("input");
            return {elementwise_type(input), type_like(input, DType::Bool, {})};
          },
          .covers = [](const Call& call) { return first_is_float(call) && has_probability(call); },
          .decompose = [](Builder& builder,
                          const Call& call) { return dropout({builder, call}, nullptr); }});
  // It multiplies by zero instead of selecting zero, because a dropped NaN stays NaN in eager.
  define(table, {"native_dropout_backward(Tensor grad_output, Tensor mask, float scale)"},
         pointwise({.result = Result::Float,
                    .formula =
                        [](const Elements& x) {
                          return x[0] *
                                 choose(x[1], constant(x.call.real("scale"), x[0]->dtype), 0.0);
                        },
                    .accepts = is_float}));
}

}  // namespace graphopt::ops
