// Tensors made from numbers alone.
#include "ops/factories.h"
#include "ops/expansion.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {

TensorType factory_type(const Call& call, DType otherwise) {
  const DType dtype = dtype_or(call, call.has("self") ? call.type("self").dtype : otherwise);
  if (!call.has("size") && call.has("self"))
    return type_like(call.type("self"), dtype, call.arg("memory_format"));
  const Shape sizes = call.has("size") ? call.syms("size") : Shape();
  for (const Sym& size : sizes) call.require(less_equal(0, size), "sizes that are not negative");
  if (!call.has("stride"))
    return type_like(contiguous_type(dtype, sizes), dtype, call.arg("memory_format"));
  if (call.syms("stride").size() != sizes.size()) fail("the sizes and strides differ in number");
  return {dtype, sizes, call.syms("stride")};
}

namespace {

Expr number(const Arg& value, DType dtype) {
  return value.is<Sym>() ? integer(value.as<Sym>(), dtype) : constant(value.to_real(), dtype);
}

// Each of these becomes graphopt::full, which has no operand to keep alive.
Op filled(const std::function<Arg(const Call&)>& fill) {
  const auto type = [=](const Call& call) {
    if (!fill(call).is_number()) require_native(DType::C64);
    const Arg value = fill(call);
    const DType of_reals = call.graph().default_dtype;
    return factory_type(call,
                        call.has("fill_value") ? result_dtype({&value, 1}, of_reals) : of_reals);
  };
  return {.infer = [=](const Call& call) { return Types{type(call)}; },
          .decompose = [=](Builder& builder, const Call& call) -> std::vector<Value*> {
            const TensorType result = type(call);
            return {builder.call("graphopt.full",
                                 {result.sizes, result.strides, fill(call), result.dtype})};
          }};
}

Op filled_with(double value) {
  return filled([=](const Call&) { return value; });
}

Op filled_from(const char* name) {
  return filled([=](const Call& call) { return call.arg(name); });
}

struct Progression {
  Arg start;
  Arg step;
  [[nodiscard]] bool is_integral() const { return start.is<Sym>() && step.is<Sym>(); }
};

Progression progression(const Call& call) {
  return {call.has("start") ? call.arg("start") : 0, call.has("step") ? call.arg("step") : 1};
}

Types infer_arange(const Call& call) {
  const auto [start, step] = progression(call);
  const Arg& end = call.arg("end");
  if (step.is_number(0)) fail("the step must not be zero");
  const bool is_integral = progression(call).is_integral() && end.is<Sym>();
  const DType dtype = dtype_or(call, is_integral ? DType::I64 : call.graph().default_dtype);
  if (dtype == DType::Bool) fail<UnsupportedError>("a range of bools");
  if (!is_integral && !is_float(dtype)) fail<UnsupportedError>("an integer range with real bounds");
  const Sym length = is_integral ? ceildiv(end.as<Sym>() - start.as<Sym>(), step.as<Sym>())
                                 : to_integer(Atom::Kind::Ceil,
                                              (end.to_real() - start.to_real()) / step.to_real());
  call.require(less_equal(0, length), "a step towards the end");
  return {contiguous_type(dtype, {length})};
}

void lower_arange(Lowering& lowering, const Node& node) {
  lowering.define(node.result(), [&lowering, &node](const Index& index) {
    const Progression range = progression(node.call());
    const Expr value =
        range.is_integral()
            ? lowering.index_value(range.start.as<Sym>() + index[0] * range.step.as<Sym>())
            : number(range.start, DType::F64) +
                  cast(lowering.index_value(index[0]), DType::F64) * number(range.step, DType::F64);
    return cast(value, node.result()->type().dtype);
  });
}

Value* expand_full(Builder& builder, const Call& call) {
  const TensorType type = result_type(call);
  const Keywords options = {{"dtype", type.dtype}};
  if (!is_dense(type)) {
    return builder.call(
        "aten.as_strided",
        {builder.call("aten.full", {Shape{storage_span(type)}, call.arg("fill_value")}, options),
         type.sizes, type.strides});
  }
  const DimOrder order = plainest_order(type);
  Shape sizes;
  for (const int dim : order) sizes.push_back(type.sizes[dim]);
  return unpermuted(builder, builder.call("aten.full", {sizes, call.arg("fill_value")}, options),
                    order);
}

// Core ATen has only the overload with a step.
Value* expand_arange(Builder& builder, const Call& call) {
  if (call.has("step")) return nullptr;
  return builder.call("aten.arange.start_step", {progression(call).start, call.arg("end")},
                      {{"dtype", result_type(call).dtype}});
}

Value* expand_iota(Builder& builder, const Call& call) {
  return Operands(builder, call).arange(call.sym("length")) * call.arg("step") + call.arg("start");
}

Value* expand_eye(Builder& builder, const Call& call) {
  const Var shaped = zeros_like_result({builder, call});
  return equals(shaped.positions(0), shaped.positions(1));
}

bool steps_towards_the_end(const Call& call) {
  const auto given = [&](const char* name, double otherwise) {
    return call.has(name) ? call.real(name).example() : otherwise;
  };
  return (given("end", 0) - given("start", 0)) * given("step", 1) >= 0;
}

std::vector<Requirement> requirements() {
  return {
      {"full full_like new_full", fit_the_result({"fill_value"})},
      {"fill", fit_the_result({"value"})},
      {"scalar_tensor", fit_the_arithmetic({"s"})},
      {"eye", number_satisfies("n", is_not_negative)},
      {"eye", number_satisfies("m", is_not_negative)},
      {"arange", steps_towards_the_end},
  };
}

}  // namespace

void define_factories(OpTable& table) {
  const auto factory = [](std::string_view head) {
    return fmt::format("{}, *, {})", head, kTensorOptions);
  };
  const auto formatted = [](std::string_view head) {
    return fmt::format("{}, *, {}, MemoryFormat? memory_format=None)", head, kTensorOptions);
  };
  define(
      table,
      {"graphopt::full(SymInt[] size, SymInt[] stride, Scalar fill_value, ScalarType dtype, "
       "Device? device=None)"},
      {.traits = {.pointwise = true},
       .infer =
           [](const Call& call) { return Types{factory_type(call, call.graph().default_dtype)}; },
       .lower =
           [](Lowering& lowering, const Node& node) {
             lowering.define(node.result(), [&node](const Index&) {
               return number(node.call().arg("fill_value"), node.result()->type().dtype);
             });
           },
       .expand = {expand_full, Expansion::Fit::Exact}});
  define(table,
         {factory("full(SymInt[] size, Scalar fill_value"),
          formatted("full_like(Tensor self, Scalar fill_value"),
          factory("new_full(Tensor self, SymInt[] size, Scalar fill_value")},
         filled_from("fill_value"));
  define(table, {factory("scalar_tensor(Scalar s")}, filled_from("s"));
  define(table, {"fill.Scalar(Tensor self, Scalar value)"}, filled_from("value"));
  define(table,
         {factory("ones(SymInt[] size"), formatted("ones_like(Tensor self"),
          factory("new_ones(Tensor self, SymInt[] size")},
         filled_with(1));
  // Uninitialized memory may hold anything, zeros included.
  define(table,
         {factory("zeros(SymInt[] size"), formatted("zeros_like(Tensor self"),
          factory("new_zeros(Tensor self, SymInt[] size"), "zero(Tensor self)",
          factory("_efficientzerotensor(SymInt[] size"),
          formatted("empty.memory_format(SymInt[] size"), formatted("empty_like(Tensor self"),
          factory("new_empty(Tensor self, SymInt[] size"),
          factory("empty_strided(SymInt[] size, SymInt[] stride"),
          factory("new_empty_strided(Tensor self, SymInt[] size, SymInt[] stride")},
         filled_with(0));
  define(table,
         {factory("arange(Scalar end"), factory("arange.start(Scalar start, Scalar end"),
          factory("arange.start_step(Scalar start, Scalar end, Scalar step=1")},
         {.traits = {.pointwise = true},
          .infer = infer_arange,
          .lower = lower_arange,
          .expand = expand_arange});
  define(table,
         {"prims::iota(SymInt length, *, SymInt start, SymInt step, ScalarType dtype, Device "
          "device, bool requires_grad)"},
         {.traits = {.pointwise = true},
          .infer =
              [](const Call& call) {
                return Types{contiguous_type(dtype_or(call, DType::I64), {call.sym("length")})};
              },
          .lower = lower_arange,
          .expand = expand_iota});
  define(table, {factory("eye(SymInt n"), factory("eye.m(SymInt n, SymInt m")},
         {.traits = {.pointwise = true},
          .infer =
              [](const Call& call) {
                return Types{contiguous_type(dtype_or(call, call.graph().default_dtype),
                                             {call.sym("n"), call.sym(call.has("m") ? "m" : "n")})};
              },
          .lower =
              [](Lowering& lowering, const Node& node) {
                lowering.define(node.result(), [&lowering, &node](const Index& index) {
                  return cast(lowering.holds(equal(index[0], index[1])),
                              node.result()->type().dtype);
                });
              },
          .expand = expand_eye});
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
