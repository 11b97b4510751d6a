#include <algorithm>
#include <ranges>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "support/format.h"

namespace graphopt {
namespace {

bool is_kept(const Graph& graph, const Op& op) {
  return std::ranges::any_of(graph.keep, [&](const std::string& name) {
    const std::vector<const Op*> named = graph.ops().overloads(name);
    return std::ranges::find(named, &op) != named.end();
  });
}

bool is_covered(const Node& node) {
  const Op& op = node.op();
  if (!op.lower && !op.decompose) return false;
  const auto computes = [](const Value* value) { return value == nullptr || is_native(value->type().dtype); };
  const bool only_moves = op.traits.view || op.name() == "graphopt.copy.default";
  if (!only_moves && !(std::ranges::all_of(node.operands(), computes) && std::ranges::all_of(node.results(), computes))) {
    return false;
  }
  try {
    if (node.has_recorded_types) static_cast<void>(infer(node.call()));
    return !op.covers || op.covers(node.call());
  } catch (const UnsupportedError&) {
    return false;
  }
}

// Gives a decomposition's result the type that `original` has, and storage of its own.
Value* conform(Builder& builder, Value* replacement, const Value& original, size_t first_new_value) {
  const TensorType& type = original.type();
  if (replacement->type() == type && std::cmp_greater_equal(replacement->base()->id(), first_new_value)) return replacement;
  if (replacement->type().rank() != type.rank()) replacement = builder.reshape(replacement, type.sizes);
  Value* copy = builder.copy_as(replacement, type);
  copy->producer()->has_recorded_types = copy->type() != type;
  copy->set_type(type);
  return copy;
}

// False if the decomposition does not give what the graph uses.
bool replace(Builder& builder, Node& node) {
  const size_t first_new_value = builder.graph().value_count();
  const std::vector<Value*> replacements = node.op().decompose(builder, node.call());
  const auto is_served = [&](const Value* result) {
    if (result == nullptr || !result->is_used()) return true;
    const Value* replacement = replacements.at(result->index());
    return replacement != nullptr && replacement->type().numel().example() == result->type().numel().example();
  };
  if (!std::ranges::all_of(node.results(), is_served)) return false;
  for (Value* result : node.results()) {
    if (result == nullptr || !result->is_used()) continue;
    Value* replacement = conform(builder, replacements[result->index()], *result, first_new_value);
    replacement->set_name(result->name());
    builder.graph().replace_uses(result, replacement);
  }
  builder.graph().erase(node);
  return true;
}

}  // namespace

void decompose(Graph& graph) {
  std::vector<Node*> pending = graph.nodes();
  std::ranges::reverse(pending);
  while (!pending.empty()) {
    Node& node = *pending.back();
    pending.pop_back();
    in_context([&] { return describe(node); }, [&] {
      node.is_opaque = !is_covered(node) || (node.op().decompose && is_kept(graph, node.op()));
      if (node.is_opaque || !node.op().decompose) return;
      Builder builder(node);
      node.is_opaque = !replace(builder, node);
      pending.insert(pending.end(), builder.added().rbegin(), builder.added().rend());
    });
  }
  eliminate_dead_code(graph);
}

}  // namespace graphopt
