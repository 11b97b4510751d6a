// Copies and conversions. Inside a graph a copy costs nothing, since layouts are free.
#include <algorithm>

#include "ops/expansion.h"
#include "ops/pointwise.h"
#include "ops/valid_calls.h"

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

Arg memory_format(const char* name) { return Tag{Tag::Kind::MemoryFormat, name}; }

// Stores `elements` with the strides of a type that is not dense. Null if those overlap.
Value* with_gaps(Builder& builder, const TensorType& type, Value* elements) {
  if (may_overlap(type)) return nullptr;
  Value* storage =
      builder.call("aten.empty_strided", {type.sizes, type.strides}, {{"dtype", type.dtype}});
  return builder.call("aten.as_strided_scatter", {storage, Var(builder, elements).to(type.dtype),
                                                  type.sizes, type.strides, 0});
}

Value* expand_copy(Builder& builder, const Call& call) {
  const TensorType type = result_type(call);
  if (!is_dense(type)) return with_gaps(builder, type, call.value("self"));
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

// libtorch has a derivative only for the form that writes in place.
std::vector<Value*> derive_copy(Builder& builder, const Derivation& derivation) {
  Var gradient(builder, derivation.tangents[0]);
  std::vector<Value*> gradients = {gradient("aten.zeros_like")};
  if (derivation.node.operands().size() == 1) return gradients;
  const TensorType& source = derivation.node.operands()[1]->type();
  const int added = gradient.type().rank() - source.rank();
  Shape broadcast;
  for (int dim = 0; dim < gradient.type().rank(); ++dim) {
    if (dim < added || source.sizes[dim - added] == 1) broadcast.emplace_back(dim);
  }
  if (!broadcast.empty()) gradient = gradient("aten.sum.dim_IntList", {broadcast, true});
  gradients.push_back(broadcast.empty() ? gradient : gradient("aten.view", {source.sizes}));
  return gradients;
}

std::vector<Requirement> requirements() {
  return {
      {"fill", fit_the_result({"value"})},
  };
}

}  // namespace

void define_copies(OpTable& table) {
  Op copy = copy_of("self", [](const Call& call) {
    const TensorType& source = call.type("self");
    return type_like(source, dtype_or(call, source.dtype), call.arg("memory_format"));
  });
  define(table, {"lift_fresh_copy(Tensor self)"}, expanding_into(copy, "aten.clone"));
  copy.traits.copy = true;
  copy.traits.may_be_identity = true;
  define(
      table,
      {"clone(Tensor self, *, MemoryFormat? memory_format=None)",
       "_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
       "bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None)"},
      copy);
  const Op convert = copy_of("a", [](const Call& call) {
    return type_like(call.type("a"), call.arg("dtype").as<DType>(), {});
  });
  define(
      table, {"prims::convert_element_type(Tensor a, ScalarType dtype)"},
      expanding(convert, [](const Operands& x) { return x["a"].to(x.arg("dtype").as<DType>()); }));
  Op overwrite = copy_of("src", [](const Call& call) {
    const TensorType& destination = call.type("self");
    if (call.arg("src").is<Value*>()) {
      require_same_sizes(call, destination.sizes,
                         broadcast_sizes(call, destination.sizes, call.type("src").sizes));
    }
    return fresh(destination);
  });
  overwrite.derive = derive_copy;
  define(table, {"copy(Tensor self, Tensor src, bool non_blocking=False)"}, overwrite);
  const Op fill = copy_of("value", [](const Call& call) {
    require_rank(call.type("value"), 0, 0);
    return fresh(call.type("self"));
  });
  define(table, {"fill.Tensor(Tensor self, Tensor value)"}, expanding(fill, [](const Operands& x) {
           return x["self"]("aten.copy", {x.arg("value")});
         }));
  // Gives a decomposition's result the type that the op had.
  Op retype = copy_of("self", [](const Call& call) {
    TensorType type{call.arg("dtype").as<DType>(), call.syms("size"), call.syms("stride")};
    const Shape& from = call.type("self").sizes;
    if (type.strides.size() != type.sizes.size() ||
        !std::ranges::equal(from, type.sizes, {}, &Sym::example, &Sym::example)) {
      fail("{} cannot be copied as {}", call.type("self"), type);
    }
    return type;
  });
  retype.expand = {expand_copy, Expansion::Fit::Exact};
  retype.derive = [](Builder&, const Derivation& derivation) { return derivation.tangents; };
  define(table, {"graphopt::copy(Tensor self, ScalarType dtype, SymInt[] size, SymInt[] stride)"},
         retype);
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
