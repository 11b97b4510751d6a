// Copies and conversions. Inside a graph a copy costs nothing, since layouts are free.
#include "ops/pointwise.h"

namespace graphopt::ops {
namespace {

Op copy_of(const char* source, std::function<TensorType(const Call&)> type) {
  return {.traits = {.pointwise = true},
          .infer = [type = std::move(type)](const Call& call) { return Types{type(call)}; },
          .lower =
              [=](Lowering& lowering, const Node& node) {
                lowering.define(node.result(), [&lowering, &node, source](const Index& index) {
                  const TensorType& result = node.result()->type();
                  return cast(lowering.read_broadcast(node.call().arg(source), result.sizes, index),
                              result.dtype);
                });
              },
          .simplify = [=](const Node& node) { return if_same_type(node, source); }};
}

// The same elements in storage of their own.
TensorType fresh(const TensorType& type) {
  return is_dense(type) ? type_like(type, type.dtype, {}) : contiguous_type(type.dtype, type.sizes);
}

}  // namespace

void define_copies(OpTable& table) {
  define(
      table,
      {"clone(Tensor self, *, MemoryFormat? memory_format=None)", "lift_fresh_copy(Tensor self)",
       "_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
       "bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None)"},
      copy_of("self", [](const Call& call) {
        const TensorType& source = call.type("self");
        return type_like(source, dtype_or(call, source.dtype), call.arg("memory_format"));
      }));
  define(table, {"prims::convert_element_type(Tensor a, ScalarType dtype)"},
         copy_of("a", [](const Call& call) {
           return type_like(call.type("a"), call.arg("dtype").as<DType>(), {});
         }));
  define(table, {"copy(Tensor self, Tensor src, bool non_blocking=False)"},
         copy_of("src", [](const Call& call) {
           const TensorType& destination = call.type("self");
           if (call.arg("src").is<Value*>()) {
             require_same_sizes(call, destination.sizes,
                                broadcast_sizes(call, destination.sizes, call.type("src").sizes));
           }
           return fresh(destination);
         }));
  define(table, {"fill.Tensor(Tensor self, Tensor value)"}, copy_of("value", [](const Call& call) {
           require_rank(call.type("value"), 0, 0);
           return fresh(call.type("self"));
         }));
  // Gives a decomposition's result the type that the op had.
  define(table, {"graphopt::copy(Tensor self, ScalarType dtype, SymInt[] size, SymInt[] stride)"},
         copy_of("self", [](const Call& call) {
           TensorType type{call.arg("dtype").as<DType>(), call.syms("size"), call.syms("stride")};
           const Shape& from = call.type("self").sizes;
           if (type.strides.size() != type.sizes.size() ||
               !std::ranges::equal(from, type.sizes, {}, &Sym::example, &Sym::example)) {
             fail("{} cannot be copied as {}", call.type("self"), type);
           }
           return type;
         }));
}

}  // namespace graphopt::ops
