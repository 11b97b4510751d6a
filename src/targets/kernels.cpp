#include "targets/kernels.h"

#include <algorithm>

#include "support/format.h"
#include "targets/queries.h"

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

// It leaves the graph's guards as they were.
std::string objection_to(const Call& call, const NativeOp& native) {
  const size_t guards = call.graph().guards().size();
  std::string objection = native.objection ? native.objection(call) : "";
  call.graph().truncate_guards(guards);
  return objection;
}

bool has_layouts(const Call& call, const NativeOp& native) {
  bool has_all = true;
  for (const auto& [name, order_of] : native.layouts) {
    call.arg(name).for_each_value([&](const Value* value) {
      const DimOrder order = order_of(value->type().rank());
      has_all =
          has_all && std::ssize(order) == value->type().rank() && is_dense(value->type(), order);
    });
  }
  return has_all;
}

}  // namespace

std::shared_ptr<const NativeFunction> function_for(const Target& target, const Node& node) {
  if (!node.is_opaque) return nullptr;
  for (const NativeOp* native : natives_with_kernels(target, node.op())) {
    if (native->is_generated || !native->kernel.empty() || native->build) continue;
    if (has_layouts(node.call(), *native) && objection_to(node.call(), *native).empty())
      return native->function;
  }
  return nullptr;
}

std::string refusal_by_kernels(const Call& call) {
  const Op& op = call.op();
  if (op.kernels.empty() || op.is_registered || op.formula) return "";
  std::vector<std::string> refusals;
  for (const auto& kernel : op.kernels) {
    const std::string objection = objection_to(call, *kernel);
    if (objection.empty()) return "";
    refusals.push_back(fmt::format("{}: {}", kernel->function->symbol, objection));
  }
  return fmt::format("no kernel of {} takes these arguments: {}", short_op_name(op),
                     fmt::join(refusals, "; "));
}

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
