#include "ops/expansion.h"

#include <algorithm>

namespace graphopt::ops {

Op expanding_into(Op op, const std::string& other) {
  return expanding(std::move(op), [other](const Operands& x) {
    return x.builder().add(other, {x.args().begin(), x.args().end()})->results();
  });
}

TensorType result_type(const Call& call) { return infer(call).at(0).value(); }

Var zeros_like_result(const Operands& x) {
  const TensorType type = result_type(x);
  return x.call("aten.full", {type.sizes, 0}, {{"dtype", type.dtype}});
}

DimOrder plainest_order(const TensorType& type) {
  return is_dense(type, row_major(type.rank())) ? row_major(type.rank())
                                                : memory_order(type.sizes, type.strides);
}

Value* unpermuted(Builder& builder, Value* value, const DimOrder& order) {
  if (std::ranges::is_sorted(order)) return value;
  DimOrder inverse(order.size());
  for (int place = 0; place < std::ssize(order); ++place) inverse[order[place]] = place;
  return builder.call("aten.permute", {value, inverse});
}

}  // namespace graphopt::ops
