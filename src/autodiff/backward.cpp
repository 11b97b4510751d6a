#include "autodiff/backward.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "autodiff/derivative.h"
#include "format/json_args.h"
#include "graphopt/passes.h"
#include "ir/inlining.h"
#include "support/format.h"

namespace graphopt::autodiff {
namespace {

// By value. It also numbers the nodes: one without a derivative repeats the last number.
std::vector<bool> track(Graph& graph, const std::vector<bool>& is_wanted) {
  std::vector<bool> is_tracked(graph.value_count());
  for (const Input& input : graph.inputs())
    is_tracked[input.value->id()] = is_wanted[input.value->index()];
  int64_t sequence = 0;
  for (Node* node : graph.nodes()) {
    const std::vector<Value*> operands = node->operands();
    // Such a node may stand for a write through detach, which must not end the gradient unseen.
    const bool overwrites_tracked = node->origin.tracking == Tracking::Custom &&
                                    !operands.empty() && is_tracked[operands[0]->base()->id()];
    const bool reads_tracked =
        overwrites_tracked || std::ranges::any_of(operands, [&](const Value* operand) {
          return is_tracked[operand->id()];
        });
    bool has_derivative = false;
    for (const Value* result : node->results()) {
      if (result == nullptr || !reads_tracked || !passes_gradient(*node) ||
          !is_differentiable(result->type().dtype))
        continue;
      is_tracked[result->id()] = has_derivative = true;
    }
    node->origin.sequence = has_derivative ? ++sequence : sequence;
  }
  return is_tracked;
}

// The pair's symbols, in terms of the sizes of the values that it is given.
Sym::Substitution sizes_for(const Graph& pair, const std::vector<Value*>& inputs) {
  std::map<std::string, Sym> sizes;
  for (const Input& input : pair.inputs()) {
    const Shape& given = inputs.at(input.value->index())->type().sizes;
    for (size_t dim = 0; const Sym& size : input.value->type().sizes) {
      const Atom* symbol = size.atom();
      if (symbol != nullptr && symbol->kind == Atom::Kind::Symbol)
        sizes.emplace(symbol->name, given.at(dim));
      ++dim;
    }
  }
  return [sizes = std::move(sizes)](const Atom& atom) {
    return sizes.contains(atom.name) ? std::optional(sizes.at(atom.name)) : std::nullopt;
  };
}

// `outputs` are those of the pair that the other graph has already, or nulls.
std::vector<Value*> inline_gradients(Builder& builder, const Graph& pair,
                                     const std::vector<Value*>& inputs,
                                     const std::vector<Value*>& outputs,
                                     const std::vector<Value*>& tangents) {
  const Sym::Substitution sizes = sizes_for(pair, inputs);
  Inliner inliner(pair, builder, sizes);
  for (size_t i = 0; const Exit& output : pair.exits(Exit::Kind::Output)) {
    if (Value* known = outputs.at(i++)) inliner.bind(output.value, known);
  }
  for (const Input& input : pair.inputs()) inliner.bind(input.value, inputs[input.value->index()]);
  for (const auto& [value, output] : pair.tangents()) {
    Value* given = tangents.at(output);
    inliner.bind(value,
                 given != nullptr ? given : zeros_of(builder, substituted(value->type(), sizes)));
  }
  std::vector<Value*> gradients(inputs.size());
  for (const Exit& gradient : pair.exits(Exit::Kind::Gradient))
    gradients[gradient.input] = gradient.value;
  return inliner.build(std::move(gradients));
}

}  // namespace

std::optional<std::vector<bool>> frozen_inputs(const Graph& graph) {
  const Json metadata = Json::parse(graph.metadata, nullptr, false);
  const Json::json_pointer list("/python/frozen");
  if (!metadata.contains(list)) return std::nullopt;
  std::vector<bool> is_frozen(graph.inputs().size());
  for (const Json& input : metadata[list]) {
    if (input.is_number_unsigned() && input.get<size_t>() < is_frozen.size())
      is_frozen[input.get<size_t>()] = true;
  }
  return is_frozen;
}

Origin derivative_origin(const Node& node) {
  const Origin& origin = node.origin;
  return {origin.module, origin.source, origin.sequence, origin.checkpoint};
}

void add_backward(Graph& graph, const std::vector<bool>& is_wanted) {
  const std::vector<Node*> forward = graph.nodes();
  const std::vector<bool> is_tracked = track(graph, is_wanted);
  graph.has_backward = true;
  std::vector<Value*> gradients(graph.value_count());
  const auto accumulate = [&](const Value& value, Value* part) {
    Value*& sum = gradients[value.id()];
    sum = sum == nullptr ? part
                         : Builder(graph, Phase::Backward).call("aten.add.Tensor", {sum, part});
  };
  for (int index = 0; const Exit& output : graph.exits(Exit::Kind::Output)) {
    const TensorType& type = output.value->type();
    const DimOrder order =
        is_dense(type) ? memory_order(type.sizes, type.strides) : row_major(type.rank());
    TensorType tangent = dense_type(type.dtype, type.sizes, order);
    tangent.device = type.device;
    if (is_tracked[output.value->id()])
      accumulate(*output.value, graph.add_tangent("tangent", std::move(tangent), index));
    ++index;
  }
  for (const Node* node : std::views::reverse(forward)) {
    Derivation derivation{*node};
    for (const Value* result : node->results())
      derivation.tangents.push_back(result != nullptr ? gradients[result->id()] : nullptr);
    if (std::ranges::none_of(derivation.tangents, std::identity())) continue;
    const std::vector<Value*> operands = node->operands();
    for (const Value* operand : operands) derivation.is_wanted.push_back(is_tracked[operand->id()]);
    Builder builder(graph, nullptr, Phase::Backward, derivative_origin(*node));
    const std::vector<Value*> parts =
        in_context([&] { return "cannot differentiate " + describe(*node); },
                   [&] { return derive(builder, derivation); });
    for (size_t i = 0; i < operands.size(); ++i) {
      if (parts[i] != nullptr) accumulate(*operands[i], parts[i]);
    }
  }
  for (const Input& input : graph.inputs()) {
    if (Value* gradient = gradients[input.value->id()])
      graph.add_exit({Exit::Kind::Gradient, Phase::Backward, gradient, input.value->index()});
  }
  eliminate_dead_code(graph);
}

std::vector<Value*> inline_backward(Builder& builder, const Graph& pair,
                                    const std::vector<Value*>& inputs,
                                    const std::vector<Value*>& tangents) {
  return inline_gradients(builder, pair, inputs, std::vector<Value*>(tangents.size()), tangents);
}

std::vector<Value*> inline_backward(Builder& builder, const Graph& pair,
                                    const Derivation& derivation) {
  std::vector<Value*> outputs;
  std::vector<Value*> tangents;
  for (Value* result : derivation.node.results()) {
    if (result == nullptr) continue;
    outputs.push_back(result);
    tangents.push_back(derivation.tangents[result->index()]);
  }
  if (pair.exits(Exit::Kind::Output).size() != outputs.size())
    fail<UnsupportedError>("its derivative is that of a call with other results");
  return inline_gradients(builder, pair, derivation.node.operands(), outputs, tangents);
}

}  // namespace graphopt::autodiff
