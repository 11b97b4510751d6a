#include "ops/checks.h"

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

void define_checks(OpTable& table) {
  Op op = gathered(checked_type, checked_element);
  // Core ATen has no op that fails, so a graph for another compiler goes without the check.
  op.expand = [](Builder& /*builder*/, const Call& call) { return call.value("self"); };
  define(table, {"graphopt::checked(Tensor self, Tensor holds, str message)"}, op);
}

}  // namespace graphopt::ops
