#include "ops/checks.h"

#include <cmath>
#include <limits>

#include "ops/gathered.h"

namespace graphopt::ops {
namespace {

TensorType checked_type(const Call& call) {
  const Shape& sizes = call.type("self").sizes;
  if (call.type("holds").dtype != DType::Bool) fail("{} is not bool", call.type("holds"));
  require_same_sizes(call, sizes, broadcast_sizes(call, sizes, call.type("holds").sizes));
  return like_self(call);
}

Expr checked_element(Lowering& lowering, const Node& node, const Index& index) {
  const Call call = node.call();
  return lowering.required(
      lowering.read(call.value("self"), index),
      lowering.read_broadcast(call.arg("holds"), call.type("self").sizes, index),
      call.arg("message").as<std::string>());
}

}  // namespace

Var checked(const Var& value, const Var& holds, const std::string& message) {
  return value("graphopt.checked", {holds, message});
}

Var is_probability(const Var& x) {
  return x("aten.ge.Scalar", {0})("aten.logical_and", {x("aten.le.Scalar", {1})});
}

std::pair<double, double> finite_range(DType dtype) {
  if (dtype == DType::Bool || dtype == DType::U8) return {0, dtype == DType::U8 ? UINT8_MAX : 1};
  if (is_integer(dtype)) {
    const double bound = std::ldexp(1.0, 8 * byte_size(dtype) - 1);
    return {-bound, bound - 1};
  }
  double largest =
      dtype == DType::F64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
  if (is_half(dtype)) largest = dtype == DType::F16 ? 0x1.ffcp15 : 0x1.fep127;
  if (is_float8(dtype)) largest = dtype == DType::F8E4M3 ? 448 : 57344;
  return {-largest, largest};
}

void define_checks(OpTable& table) {
  Op op = gathered(checked_type, checked_element);
  // Core ATen has no op that fails, so a graph for another compiler goes without the check.
  op.expand = [](Builder& /*builder*/, const Call& call) { return call.value("self"); };
  define(table, {"graphopt::checked(Tensor self, Tensor holds, str message)"}, op);
}

}  // namespace graphopt::ops
