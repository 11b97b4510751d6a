#include "targets/expansions.h"

#include <algorithm>

#include "loops/lowering.h"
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

Value* with_gaps(Builder& builder, const TensorType& type, Value* elements) {
  if (may_overlap(type)) return nullptr;
  Value* storage =
      builder.call("aten.empty_strided", {type.sizes, type.strides}, {{"dtype", type.dtype}});
  return builder.call("aten.as_strided_scatter", {storage, Var(builder, elements).to(type.dtype),
                                                  type.sizes, type.strides, 0});
}

Value* copy(Builder& builder, const Call& call) {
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

Value* full(Builder& builder, const Call& call) {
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

Var relu(const Var& x) { return x("aten.clamp", {0}); }
Var sigmoid(const Var& x) { return ((-x)("aten.exp") + Arg(1))("aten.reciprocal"); }
Var silu(const Var& x) { return x * x("aten.sigmoid"); }

// For those whose own formula has rarer ops than it needs to.
template <Var (*kFormula)(const Var&)>
Value* activation(Builder& builder, const Call& call) {
  if (!is_float(call.type("self").dtype)) return nullptr;
  return kFormula(Var::widened(builder, call, "self")).to(result_type(call).dtype);
}

Expansion of(Value* (*build)(Builder&, const Call&), bool is_exact = false) {
  return {[=](Builder& builder, const Call& call) {
            Value* result = build(builder, call);
            return result != nullptr ? std::vector{result} : std::vector<Value*>();
          },
          is_exact};
}

Expansions all_expansions() {
  Expansions table = {
      {"graphopt.copy", of(copy, true)},         {"graphopt.full", of(full, true)},
      {"graphopt.matmul", of(matmul)},           {"graphopt.one_hot", of(one_hot)},
      {"aten._unsafe_view", of(as_view, true)},  {"aten.alias", of(as_view, true)},
      {"aten.detach", of(as_view, true)},        {"aten.lift_fresh", of(as_view, true)},
      {"aten.squeeze", of(as_view, true)},       {"aten.unsqueeze", of(as_view, true)},
      {"aten.t", of(as_permutation, true)},      {"aten.transpose", of(as_permutation, true)},
      {"aten.masked_fill", of(masked_fill)},     {"aten.relu", of(activation<relu>)},
      {"aten.sigmoid", of(activation<sigmoid>)}, {"aten.silu", of(activation<silu>)},
  };
  add_movement_expansions(table);
  return table;
}

}  // namespace

const Expansion* find_expansion(const Op& op) {
  static const Expansions expansions = all_expansions();
  static const Expansion own =
      of([](Builder& builder, const Call& call) { return call.op().expand(builder, call); });
  if (!op.lower) return nullptr;
  const auto found = expansions.find(std::string_view(op.name()).substr(0, op.name().rfind('.')));
  if (found != expansions.end()) return &found->second;
  return op.expand ? &own : nullptr;
}

}  // namespace graphopt::targets
