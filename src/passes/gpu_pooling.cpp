#include "passes/gpu_pooling.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "graphopt/passes.h"
#include "ops/shapes.h"
#include "ops/var.h"
#include "passes/decomposition.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

DType narrowest_index(const Sym& positions) {
  const int64_t most = positions.bounds().max;
  return most <= std::numeric_limits<int16_t>::max()   ? DType::I16
         : most <= std::numeric_limits<int32_t>::max() ? DType::I32
                                                       : DType::I64;
}

// The pooling over the same windows that gave the indices, or null.
Node* forward_of(const Node& backward) {
  const Value* indices = backward.call().value("indices");
  while (indices->producer() != nullptr && indices->producer()->op().traits.detaches)
    indices = indices->producer()->operands()[0];
  Node* forward = indices->producer();
  const bool is_same =
      forward != nullptr &&
      fmt::format("{}_backward", forward->op().family()) == backward.op().family() &&
      forward->call().type("self").sizes == backward.call().type("self").sizes &&
      std::ranges::all_of(
          forward->op().schema.parameters | std::views::drop(1), [&](const Parameter& setting) {
            return forward->call().arg(setting.name) == backward.call().arg(setting.name);
          });
  return is_same ? forward : nullptr;
}

void gather_gradient(Graph& graph, Node& backward, int dims) {
  const Op& op = graph.ops().get(fmt::format("graphopt.max_pool{}d_gradient", dims));
  std::vector<Arg> args = backward.args();
  Node* forward = forward_of(backward);
  if (forward == nullptr || !op.covers({graph, op, args})) return;
  const TensorType& input = backward.call().type("self");
  Builder after_forward(graph, graph.next(*forward), forward->phase, forward->origin);
  args.back() =
      ops::Var(after_forward, forward->result(1))
          .to(narrowest_index(product(ops::part(input.sizes, input.rank() - dims, input.rank()))));
  // Only the input's type is needed, so it is not saved.
  Builder builder(backward);
  args[1] = builder.call("aten.empty_strided",
                         {input.sizes, dense_strides(input.sizes, ops::suggested_order(input))},
                         {{"dtype", input.dtype}});
  graph.replace_uses(backward.result(),
                     conform(builder, builder.add(op, args)->result(), *backward.result(), 0));
}

}  // namespace

void gather_pooling_gradients(Graph& graph, const Target& target) {
  for (Node* node : graph.nodes()) {
    const std::string_view family = node->op().family();
    if (!family.starts_with("aten.max_pool") || !family.ends_with("_with_indices_backward"))
      continue;
    const bool is_kept = std::ranges::any_of(
        graph.keep, [&](const std::string& name) { return targets::names(name, node->op()); });
    if (!is_kept && !node->is_opaque && targets::generates(target, node->op()))
      gather_gradient(graph, *node, family.starts_with("aten.max_pool2d") ? 2 : 3);
  }
  eliminate_dead_code(graph);
}

}  // namespace graphopt
