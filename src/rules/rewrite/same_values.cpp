#include "rules/rewrite/same_values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <unordered_set>

#include "graphopt/error.h"
#include "ir/consumers.h"
#include "ops/interpreter.h"
#include "rules/rewrite/editing.h"

namespace graphopt::rules {
namespace {

using Pairs = std::vector<std::pair<Value*, Value*>>;
using Leaves = std::map<const Value*, const Value*>;

// Ordinary numbers; large ones, which reach most clamps; and ones that a logarithm takes.
constexpr std::array<std::pair<double, double>, 3> kRanges = {{{-2, 2}, {-30, 30}, {0.1, 0.9}}};

// Those, and one that reaches beyond each larger bound among the nodes' arguments.
std::vector<std::pair<double, double>> ranges_for(const std::vector<Node*>& nodes) {
  constexpr std::array kBounding = {"aten.clamp", "aten.hardtanh", "aten.threshold", "aten.lt",
                                    "aten.le",    "aten.gt",       "aten.ge"};
  std::vector<std::pair<double, double>> ranges(kRanges.begin(), kRanges.end());
  for (const Node* node : nodes) {
    const auto is_its = [&](const char* name) { return node->op().family().starts_with(name); };
    for (const Arg& arg : node->args()) {
      const double bound = arg.is_number() ? std::abs(arg.to_real().example()) : 0;
      if (bound > 10 && bound < 1e9 && std::ranges::any_of(kBounding, is_its))
        ranges.emplace_back(-3 * bound, 3 * bound);
    }
  }
  return ranges;
}

// Nothing if the pairs need more than the leaves and constants.
std::optional<std::vector<Node*>> nodes_between(Graph& graph, const Pairs& pairs,
                                                const Leaves& leaves) {
  std::vector<const Value*> pending;
  for (const auto& [first, second] : pairs) pending.insert(pending.end(), {first, second});
  std::unordered_set<Node*> found;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (leaves.contains(value) || value->kind() == Value::Kind::Constant) continue;
    Node* node = value->producer();
    if (node == nullptr || !(node->op().is_torch_builtin() || node->op().is_internal()))
      return std::nullopt;
    if (found.insert(node).second) std::ranges::copy(node->operands(), std::back_inserter(pending));
  }
  std::vector<Node*> nodes(found.begin(), found.end());
  sort_by_position(graph, nodes);
  return nodes;
}

// Integers are 0 or 1, since they may be indices.
HostTensor made_up(const Value& value, std::pair<double, double> range, uint64_t seed) {
  std::mt19937_64 generator(seed);
  std::uniform_real_distribution<double> uniform(range.first, range.second);
  std::vector<double> elements(example_elements(value));
  for (double& element : elements) {
    element =
        is_float(value.type().dtype) ? uniform(generator) : static_cast<double>(generator() & 1);
  }
  HostTensor tensor(value.type());
  tensor.assign(elements);
  return tensor;
}

// Loose enough for an approximation such as GELU by tanh, whose gradient is as close.
double tolerance_for(const std::vector<Node*>& nodes) {
  const auto rounds_to_half = [](const Value* r) {
    return r != nullptr && is_half(r->type().dtype);
  };
  const bool has_halves = std::ranges::any_of(nodes, [&](const Node* node) {
    return std::ranges::any_of(node->results(), rounds_to_half);
  });
  return has_halves ? 3e-2 : 1e-3;
}

// Relative, over the elements that both have finite. Nothing if there are none.
std::optional<double> difference(const HostTensor& first, const HostTensor& second) {
  const std::vector<double> expected = first.elements();
  const std::vector<double> found = second.elements();
  double error = 0;
  double size = 0;
  bool has_any = expected.empty();
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(expected[i]) || !std::isfinite(found[i])) continue;
    error += (found[i] - expected[i]) * (found[i] - expected[i]);
    size += expected[i] * expected[i];
    has_any = true;
  }
  if (!has_any) return std::nullopt;
  return error == 0 ? 0 : std::sqrt(error / size);
}

}  // namespace

bool have_same_values(Graph& graph, const Pairs& pairs, const Leaves& leaves) try {
  const std::optional<std::vector<Node*>> nodes = nodes_between(graph, pairs, leaves);
  const auto has_one_type = [](const auto& pair) {
    return same_example_shape(pair.first->type(), pair.second->type());
  };
  if (!nodes || !std::ranges::all_of(pairs, has_one_type)) return false;
  std::vector<bool> is_compared(pairs.size());
  for (const auto& range : ranges_for(*nodes)) {
    ops::HostTensors tensors;
    for (const auto& [leaf, source] : leaves)
      tensors.emplace(leaf, made_up(*leaf, range, source->id()));
    for (const Constant& constant : graph.constants())
      tensors.emplace(constant.value, ops::tensor_of(constant));
    for (const Node* node : *nodes) ops::interpret(*node, tensors);
    for (size_t i = 0; i < pairs.size(); ++i) {
      const auto error = difference(tensors.at(pairs[i].first), tensors.at(pairs[i].second));
      if (error && !(*error <= tolerance_for(*nodes))) return false;
      is_compared[i] = is_compared[i] || error.has_value();
    }
  }
  return std::ranges::all_of(is_compared, std::identity());
} catch (const UnsupportedError&) {
  return false;
}

}  // namespace graphopt::rules
