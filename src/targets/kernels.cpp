#include "targets/kernels.h"

#include <algorithm>

#include "support/format.h"

namespace graphopt::targets {
namespace {

// What the value is a plain copy of, or null.
Value* copied_from(const Value& value) {
  const Node* node = value.producer();
  if (node == nullptr || !(node->op().traits.copy || node->op().family() == "graphopt.copy"))
    return nullptr;
  Value* source = node->call().value("self");
  const TensorType& from = source->type();
  const TensorType& to = value.type();
  const bool is_plain =
      from.dtype == to.dtype && from.sizes == to.sizes && from.device == to.device;
  return is_plain ? source : nullptr;
}

Value* in_order(Builder& builder, Value* value, const DimOrder& order) {
  const TensorType& type = value->type();
  if (is_dense(type, order)) return value;
  // Between two kernels that want one layout, a tensor does not go back to eager's.
  if (Value* source = copied_from(*value); source != nullptr && is_dense(source->type(), order))
    return source;
  return builder.copy_as(value, dense_type(type.dtype, type.sizes, order));
}

const Op& kernel_op(OpTable& ops, const std::string& name, const Op& like) {
  if (const Op* known = ops.find(name)) return *known;
  const std::string& schema = like.schema.text;
  return ops.add({.schema = Schema::parse(name + schema.substr(schema.find('('))),
                  .traits = {.random = like.traits.random,
                             .effectful = like.traits.effectful,
                             .stateful = like.traits.stateful}});
}

// New layouts may give the results other strides.
Types types_for(const Node& node, const Call& call) {
  if (node.has_recorded_types || std::ranges::equal(call.args(), node.args()))
    return node.result_types();
  return infer(call);
}

void check_results(const Node& node, const std::vector<Value*>& built) {
  if (built.size() != node.results().size())
    fail("the op has {} results, but its kernel gives {}", node.results().size(), built.size());
  for (const Value* result : node.results()) {
    if (result == nullptr || !result->is_used()) continue;
    const Value* found = built[result->index()];
    if (found == nullptr || !same_example_shape(found->type(), result->type())) {
      fail("result {} is {}, but the kernel gives {}", result->index(), result->type(),
           found == nullptr ? "None" : to_string(found->type()));
    }
    for (int dim = 0; dim < result->type().rank(); ++dim) {
      node.call().require(equal(found->type().sizes[dim], result->type().sizes[dim]),
                          "its kernel to give the sizes that it does");
    }
  }
}

}  // namespace

std::variant<std::vector<Arg>, std::string> offer(Builder& builder, const Node& node,
                                                  const NativeOp& native) {
  const Schema& schema = node.op().schema;
  if (node.op().traits.view && (!native.layouts.empty() || !native.kernel.empty() || native.build))
    fail("a view shares its operand's memory, so it can have neither a kernel nor a layout");
  std::vector<Arg> args = node.args();
  for (const auto& [name, order_of] : native.layouts) {
    const auto index = schema.find(name);
    if (!index) return fmt::format("it has no '{}' to lay out", name);
    if (schema.parameters[*index].is_written)
      fail("'{}' is written to, so it cannot be copied into a layout", name);
    std::string objection;
    args[*index] = args[*index].map_values([&](Value* value) {
      const DimOrder order = order_of(value->type().rank());
      if (std::ranges::is_permutation(order, row_major(value->type().rank())))
        return in_order(builder, value, order);
      objection = fmt::format("{} is {}, but its layout is {}", name, value->type(), order);
      return value;
    });
    if (!objection.empty()) return objection;
  }
  if (!native.objection) return args;
  Graph& graph = builder.graph();
  const size_t guards = graph.guards().size();
  std::string objection = native.objection({graph, node.op(), args});
  if (objection.empty()) return args;
  graph.truncate_guards(guards);
  return objection;
}

std::vector<Value*> hand_over(Builder& builder, const Node& node, const NativeOp& native,
                              std::vector<Arg> args) {
  Graph& graph = builder.graph();
  const Call call(graph, node.op(), args);
  if (native.build) {
    std::vector<Value*> built = native.build(builder, call);
    check_results(node, built);
    return built;
  }
  const Types types = types_for(node, call);
  const bool stays = native.kernel.empty();
  const Op& op = stays ? node.op() : kernel_op(graph.ops(), native.kernel, node.op());
  Node* added =
      graph.insert(builder.position(), op, op.schema.bind(std::move(args)), types, node.phase);
  added->origin = node.origin;
  added->has_recorded_types = node.has_recorded_types || !stays;
  added->is_opaque = !stays || !native.is_generated;
  return added->results();
}

}  // namespace graphopt::targets
