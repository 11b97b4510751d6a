#include "ops/collectives.h"

#include "graphopt/builder.h"
#include "ir/writes.h"
#include "ops/shapes.h"
#include "support/format.h"

namespace graphopt::ops {
namespace {

const TensorType& operand_type(const Call& call) { return call.args()[0].as<Value*>()->type(); }

Types infer_same(const Call& call) {
  return {contiguous_type(operand_type(call).dtype, operand_type(call).sizes)};
}

Types infer_waited(const Call& call) {
  return {type_like(operand_type(call), operand_type(call).dtype, {})};
}

Types infer_gathered(const Call& call) {
  const TensorType& type = operand_type(call);
  const Shape sizes = type.rank() == 0 ? Shape{1} : type.sizes;
  return {contiguous_type(type.dtype, replaced(sizes, 0, sizes[0] * call.sym("group_size")))};
}

Types infer_scattered(const Call& call) {
  const TensorType& type = operand_type(call);
  const Sym& ranks = call.sym("group_size");
  require_rank(type, 1, std::max(type.rank(), 1));
  call.require(less(0, ranks), "a rank");
  call.require(equal(mod(type.sizes[0], ranks), 0), "as many rows for each rank");
  return {contiguous_type(type.dtype, replaced(type.sizes, 0, floordiv(type.sizes[0], ranks)))};
}

// As in PyTorch, the loss is the sum of all ranks' losses.
std::vector<Value*> derive_collective(Builder& builder, const Derivation& derivation) {
  const Call call = derivation.node.call();
  const std::string_view name = call.op().base_name();
  Value* tangent = derivation.tangents[0];
  if (name == "wait_tensor") return {tangent};
  if (call.has("reduce_op") && call.arg("reduce_op") != Arg("sum"))
    fail<UnsupportedError>("only a collective that sums has a derivative");
  const Arg& ranks = call.arg("group_size");
  const Arg& group = call.arg("group_name");
  const auto communicate = [&](const char* op, std::vector<Arg> args) {
    Value* started = builder.call(fmt::format("_c10d_functional.{}", op), std::move(args));
    return builder.call("_c10d_functional.wait_tensor", {started});
  };
  if (name == "all_reduce") return {communicate("all_reduce", {tangent, "sum", group})};
  if (name == "reduce_scatter_tensor")
    return {communicate("all_gather_into_tensor", {tangent, ranks, group})};
  return {builder.reshape(communicate("reduce_scatter_tensor", {tangent, "sum", ranks, group}),
                          operand_type(call).sizes)};
}

}  // namespace

bool is_wait(const Node& node) {
  return node.op().traits.collective && node.op().base_name() == "wait_tensor";
}

bool runs_until_waited_for(const Node& node) {
  if (!node.op().traits.collective || is_wait(node) || node.results().size() != 1 ||
      node.result() == nullptr || writes_arguments(node.op()))
    return false;
  const std::vector<Node*>& users = node.result()->users();
  return node.result()->exits().empty() && users.size() == 1 && is_wait(*users[0]) &&
         users[0]->phase == node.phase;
}

bool finishes_collective(const Node& node) {
  const Node* start = is_wait(node) ? node.operands()[0]->producer() : nullptr;
  return start != nullptr && runs_until_waited_for(*start);
}

void define_collective(Op& op) {
  const std::string_view name = op.base_name();
  // Not every call can return before it ends, and two ranks that both send first would then hang.
  if (name == "isend" || name == "irecv" || name == "batch_p2p_ops")
    fail<UnsupportedError>("the point-to-point op {} is not supported", short_op_name(op));
  // Other ranks take part, whether or not this one uses the result.
  op.traits.effectful = true;
  if (name == "all_reduce" || name == "broadcast") op.infer = infer_same;
  if (name == "wait_tensor") op.infer = infer_waited;
  if (name == "all_gather_into_tensor") op.infer = infer_gathered;
  if (name == "reduce_scatter_tensor") op.infer = infer_scattered;
  if (name == "all_reduce" || name == "wait_tensor" || name == "all_gather_into_tensor" ||
      name == "reduce_scatter_tensor")
    op.derive = derive_collective;
}

}  // namespace graphopt::ops
