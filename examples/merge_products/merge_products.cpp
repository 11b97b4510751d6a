// A plugin that merges the linear layers that share an input, such as an attention's q, k and v.
// Their number varies, so this is a walk over the graph rather than a pattern.
#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <vector>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "graphopt/rules.h"

namespace {

using namespace graphopt;

// y = x @ weight + bias, and the two products that differentiate it.
struct Layer {
  Node* product = nullptr;
  Value* x = nullptr;
  Value* weight = nullptr;
  Value* bias = nullptr;
  Node* input_gradient = nullptr;   // dy @ weight.T
  Node* weight_gradient = nullptr;  // dy.T @ x
};

bool is(const Node& node, std::string_view op) { return node.op().name() == op; }

// The weights are inputs, so no layer can depend on its sibling.
std::optional<Layer> as_layer(Node& node) {
  const Call call = node.call();
  Layer layer{&node};
  if (is(node, "aten.mm.default")) {
    layer.x = call.value("self");
  } else if (is(node, "aten.addmm.default") && call.arg("alpha").is_number(1) &&
             call.arg("beta").is_number(1)) {
    layer.x = call.value("mat1");
    layer.bias = call.value("self");
    if (layer.bias->kind() != Value::Kind::Input ||
        layer.bias->type().sizes != Shape{node.result()->type().sizes[1]}) {
      return std::nullopt;
    }
  } else {
    return std::nullopt;
  }
  layer.weight = call.value("mat2");
  return layer.weight->base()->kind() == Value::Kind::Input ? std::optional(layer) : std::nullopt;
}

// The addition by which autograd accumulates a value, and the operand that the value is.
std::optional<std::pair<Node*, Value*>> accumulation_of(Value* value) {
  while (value->users().size() == 1 && value->users()[0]->is_view())
    value = value->users()[0]->result();
  if (value->users().size() != 1) return std::nullopt;
  Node* sum = value->users()[0];
  return is(*sum, "aten.add.Tensor") && sum->origin.sequence < 0
             ? std::optional(std::pair(sum, value))
             : std::nullopt;
}

template <class Member>
std::vector<Value*> gather(const std::vector<Layer>& layers, const Member& member) {
  std::vector<Value*> values(layers.size());
  std::ranges::transform(layers, values.begin(), member);
  return values;
}

void merge_backward(Graph& graph, const std::vector<Layer>& layers, Value* weights,
                    const Shape& widths) {
  Builder builder(*layers[0].input_gradient);
  const auto tangent = [](const Layer& layer) {
    return layer.input_gradient->call().value("self");
  };
  Value* dy = builder.call("aten.cat", {gather(layers, tangent), 1});
  Value* dx = builder.call("aten.mm", {dy, builder.call("aten.t", {weights})});
  Value* dw = builder.call("aten.mm", {builder.call("aten.t", {dy}), layers[0].x});
  const Node* pieces = builder.add("aten.split_with_sizes", {dw, widths, 0});
  for (size_t i = 0; i < layers.size(); ++i) {
    graph.replace_uses(layers[i].weight_gradient->result(), pieces->result(i));
    if (i == 0) continue;
    // The first layer's share of the input's gradient becomes the whole.
    const auto [sum, share] = accumulation_of(layers[i].input_gradient->result()).value();
    graph.replace_uses(sum->result(), sum->operands()[sum->operands()[0] == share ? 1 : 0]);
    graph.erase(*sum);
  }
  graph.replace_uses(layers[0].input_gradient->result(), dx);
}

void merge(Graph& graph, const std::vector<Layer>& layers) {
  Builder builder(*layers[0].product);
  Shape widths;
  for (const Layer& layer : layers) widths.push_back(layer.weight->type().sizes[1]);
  // Stacked as nn.Linear stores them, they are copied row by row.
  const auto rows = [&](const Layer& layer) { return builder.call("aten.t", {layer.weight}); };
  Value* weights = builder.call("aten.t", {builder.call("aten.cat", {gather(layers, rows), 0})});
  Value* y =
      layers[0].bias == nullptr
          ? builder.call("aten.mm", {layers[0].x, weights})
          : builder.call("aten.addmm", {builder.call("aten.cat", {gather(layers, &Layer::bias), 0}),
                                        layers[0].x, weights});
  const Node* pieces = builder.add("aten.split_with_sizes", {y, widths, 1});
  for (size_t i = 0; i < layers.size(); ++i)
    graph.replace_uses(layers[i].product->result(), pieces->result(i));

  const bool trains_all = std::ranges::all_of(layers, [](const Layer& layer) {
    return layer.input_gradient != nullptr && layer.weight_gradient != nullptr &&
           accumulation_of(layer.input_gradient->result());
  });
  if (trains_all) merge_backward(graph, layers, weights, widths);
}

int64_t merge_products(Graph& graph) {
  // Each layer flattens the input for itself.
  eliminate_common_subexpressions(graph);
  std::multimap<int64_t, Node*> derivatives;
  for (Node* node : graph.nodes()) {
    if (node->phase == Phase::Backward && node->origin.sequence >= 0 &&
        is(*node, "aten.mm.default")) {
      derivatives.emplace(node->origin.sequence, node);
    }
  }
  std::map<std::pair<int, bool>, std::vector<Layer>> siblings;
  for (Node* node : graph.nodes()) {
    std::optional<Layer> layer = node->phase == Phase::Forward ? as_layer(*node) : std::nullopt;
    if (!layer) continue;
    for (auto [it, end] = derivatives.equal_range(node->origin.sequence); it != end; ++it) {
      Value* right = it->second->call().value("mat2");
      if (right == layer->x) layer->weight_gradient = it->second;
      if (right->base() == layer->weight->base()) layer->input_gradient = it->second;
    }
    siblings[{layer->x->id(), layer->bias != nullptr}].push_back(*layer);
  }
  std::erase_if(siblings, [](const auto& entry) { return entry.second.size() < 2; });
  // The later ones go first, because merging replaces values that a later group may take as input.
  for (const auto& [input, layers] : std::views::reverse(siblings)) merge(graph, layers);
  return std::ssize(siblings);
}

}  // namespace

extern "C" void graphopt_plugin(graphopt::RuleSet& rules) {
  rules.add_pass("merge_products", merge_products);
}
