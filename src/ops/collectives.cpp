#include "ops/collectives.h"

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

}  // namespace

void define_collective(Op& op) {
  const std::string_view name = op.base_name();
  // Each call ends before the next begins, so two ranks that both send first would wait for ever.
  if (name == "isend" || name == "irecv" || name == "batch_p2p_ops")
    fail<UnsupportedError>("the point-to-point op {} is not supported", short_op_name(op));
  // Other ranks take part, whether or not this one uses the result.
  op.traits.effectful = true;
  if (name == "all_reduce" || name == "broadcast") op.infer = infer_same;
  if (name == "wait_tensor") op.infer = infer_waited;
  if (name == "all_gather_into_tensor") op.infer = infer_gathered;
  if (name == "reduce_scatter_tensor") op.infer = infer_scattered;
}

}  // namespace graphopt::ops
