// Random numbers: a function of the call's seed, the node and the element's position.
#include <numbers>

#include "ops/factories.h"
#include "ops/formula.h"
#include "ops/pointwise.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;

// Gives an element's next draw in [0, 1), in the dtype asked for.
using Draw = std::function<Expr(DType)>;

Op random_tensor(Expr (*formula)(const Call&, const Draw&, DType)) {
  const auto lower = [=](Lowering& lowering, const Node& node) {
    const int stream = lowering.new_random_stream();
    lowering.define(node.result(), [&lowering, &node, formula, stream](const Index& index) {
      const TensorType& type = node.result()->type();
      int64_t draws = 0;
      const auto next = [&] {
        return lowering.random(stream, linearize(index, type.sizes) + type.numel() * draws++);
      };
      const Draw draw = [&](DType dtype) {
        const Expr high = cast(next(), dtype);
        return dtype == DType::F64 ? high + cast(next(), dtype) * 0x1p-24 : high;
      };
      return cast(formula(node.call(), draw, type.dtype), type.dtype);
    });
  };
  return {.traits = {.pointwise = true, .random = true},
          .infer = [](const Call& call) { return Types{factory_type(call, DType::F32)}; },
          .covers = [](const Call& call) { return !call.has("generator"); },
          .lower = lower};
}

Expr uniform(const Call& /*call*/, const Draw& draw, DType dtype) {
  Expr value = draw(compute_dtype(dtype));
  if (!is_half(dtype)) return value;
  // Rounding to nearest could give 1.
  const double steps = dtype == DType::BF16 ? 0x1p8 : 0x1p11;
  return apply(Primitive::Floor, {value * steps}) / steps;
}

// The Box-Muller transform.
Expr normal(const Call& /*call*/, const Draw& draw, DType dtype) {
  const Expr radius = sqrt(-2.0 * log(1.0 - draw(compute_dtype(dtype))));
  return radius * apply(Primitive::Cos, {draw(compute_dtype(dtype)) * (2 * std::numbers::pi)});
}

Expr bernoulli(const Call& call, const Draw& draw, DType /*dtype*/) {
  return draw(DType::F32) < constant(call.real("p"), DType::F32);
}

Values decompose_dropout(Builder& builder, const Call& call) {
  const Var input(builder, call.value("input"));
  const bool trains = !call.has("train") || call.flag("train");
  const Real keeps = trains ? 1.0 - call.real("p") : 1.0;
  const Var everything = input("aten.ones_like", {}, {{"dtype", DType::Bool}});
  if (keeps == Real(1.0)) return {input, everything};
  const Var mask = everything("aten.bernoulli.p", {keeps});
  return {input("aten.native_dropout_backward", {mask, keeps == Real(0.0) ? 0.0 : 1.0 / keeps}),
          mask};
}

// `shape` turns draws from `source`, as many as "self" has elements, into the result.
Op distribution(const char* source, Var (*shape)(const Operands&, const Var& draws)) {
  Op op = formula([=](const Operands& x) {
    if (x.has("generator") || !first_is_float(x)) fail("it has no formula for this call");
    return shape(x, x.wide("self")(source)).to(x["self"].dtype());
  });
  op.traits.random = true;
  return op;
}

}  // namespace

void define_random(OpTable& table) {
  using X = const Operands&;
  define(table, {"bernoulli(Tensor self, *, Generator? generator=None)"},
         distribution("aten.rand_like", [](X x, const Var& draws) {
           return draws("aten.lt.Tensor", {x.wide("self")});
         }));
  define(
      table,
      {"normal_functional(Tensor self, float mean=0, float std=1, *, Generator? generator=None)"},
      distribution("aten.randn_like",
                   [](X x, const Var& draws) { return draws * x.arg("std") + x.arg("mean"); }));
  for (const auto& [name, formula] : {std::pair("rand", &uniform), {"randn", &normal}}) {
    define(table,
           {fmt::format("{}(SymInt[] size, *, {})", name, kTensorOptions),
            fmt::format("{}_like(Tensor self, *, {}, MemoryFormat? memory_format=None)", name,
                        kTensorOptions)},
           random_tensor(formula));
  }
  define(table, {"bernoulli.p(Tensor self, float p, *, Generator? generator=None)"},
         random_tensor(bernoulli));
  define(table, {"native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"},
         {.traits = {.random = true},
          .infer = [](const Call& call) -> Types {
            const TensorType& input = call.type("input");
            return {elementwise_type(input), type_like(input, DType::Bool, {})};
          },
          .covers = first_is_float,
          .decompose = decompose_dropout});
  // A product, not a choice: a dropped NaN stays NaN in eager.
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
