#include "rules/recomposition.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "graphopt/builder.h"
#include "rules/builtin/pieces.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// Capture spells the step between samples as `size / (factor * size)`. This gives `factor` for the
// inverse of such a step, and leaves any other value as it is.
Real without_size(const Real& inverse) {
  if (inverse.kind() != Real::Kind::Divide || inverse.operands()[0] != Real(1)) return inverse;
  const Real& step = inverse.operands()[1];
  if (step.kind() != Real::Kind::Divide || step.operands()[1].kind() != Real::Kind::Multiply)
    return inverse;
  const std::vector<Real>& scaled = step.operands()[1].operands();
  return scaled[1] == step.operands()[0] ? scaled[0] : inverse;
}

void restore_upsampling_factors(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (!node->op().traits.nearest_filter) continue;
    std::vector<Arg> args = node->args();
    for (Arg& arg : args) {
      if (arg.is<Real>()) arg = without_size(arg.as<Real>());
    }
    graph.set_args(*node, std::move(args));
  }
}

OpNames families(const std::vector<std::string>& names) {
  OpNames found;
  for (const std::string& name : names) found.insert(op_family(name));
  return found;
}

// The ops that compute an op, or its gradient, under a name that does not follow from its own.
const std::multimap<std::string, std::string>& other_names() {
  static const std::multimap<std::string, std::string> names = {
      {"aten.softmax", "aten._softmax"},
      {"aten.softmax", "aten._softmax_backward_data"},
      {"aten._softmax", "aten._softmax_backward_data"},
      {"aten.log_softmax", "aten._log_softmax"},
      {"aten.log_softmax", "aten._log_softmax_backward_data"},
      {"aten._log_softmax", "aten._log_softmax_backward_data"},
      {"aten.layer_norm", "aten.native_layer_norm_backward"}};
  return names;
}

std::vector<std::string> companions(const std::string& op) {
  std::vector<std::string> found = {op + "_backward"};
  const auto [first, last] = other_names().equal_range(op);
  for (auto entry = first; entry != last; ++entry) found.push_back(entry->second);
  return found;
}

// Whether the node is a lookup of the kind that capture decomposes `upsampling` into.
bool is_lookup_of(const Node& node, const Op& upsampling) {
  if (!upsampling.traits.upsamples || node.op().family() != "aten._unsafe_index") return false;
  const Value* source = node.operands()[0];
  const Schema& schema = upsampling.schema;
  const int resampled_dims = schema.parameters[schema.find("output_size").value()].list_size;
  // Only a filter that blends neighbouring elements looks into one tensor several times.
  const bool blends = std::ranges::count(source->users(), &node.op(),
                                         [](const Node* user) { return &user->op(); }) > 1;
  return source->type().rank() == resampled_dims + 2 && blends != upsampling.traits.nearest_filter;
}

// Whether the graph has a node that only PyTorch's decomposition of the family leaves.
bool has_pieces_of(Graph& graph, std::string_view family) {
  const Op* op = graph.ops().find(family);
  return std::ranges::any_of(graph.nodes(), [&](const Node* node) {
    if (node->phase != Phase::Forward) return false;
    if (node->op().family() == "aten._safe_softmax")
      return family == "aten.scaled_dot_product_attention";
    return op != nullptr && is_lookup_of(*node, *op);
  });
}

// Whether the model ran one of the ops that the built-in rules' formulas are made of under no_grad.
// Then no gradient passes through that step, so the whole op's derivative would not be the model's.
// Such a step shows only in that it repeats an earlier node's autograd sequence number.
bool hides_arithmetic_from_autograd(const Graph& graph) {
  static const OpNames steps = {"aten.add",   "aten.sub",  "aten.mul",        "aten.div",
                                "aten.pow",   "aten.sqrt", "aten.reciprocal", "aten.rsqrt",
                                "aten.exp",   "aten.erf",  "aten.tanh",       "aten.sum",
                                "aten.mean",  "aten.var",  "aten.var_mean",   "aten._to_copy",
                                "aten.clone", "aten.alias"};
  std::unordered_set<const Value*> tracked;
  for (const Exit& gradient : graph.exits(Exit::Kind::Gradient))
    tracked.insert(graph.inputs()[gradient.input].value);
  std::unordered_set<int64_t> sequences;
  for (const Node* node : graph.nodes()) {
    if (node->phase != Phase::Forward) continue;
    const bool is_recorded = sequences.insert(node->origin.sequence).second;
    const auto is_tracked = [&](const Value* value) { return tracked.contains(value); };
    if (!std::ranges::any_of(node->operands(), is_tracked)) continue;
    if (is_recorded) {
      tracked.insert(node->results().begin(), node->results().end());
    } else if (steps.contains(node->op().family()) && is_float(node->result()->type().dtype)) {
      return true;
    }
  }
  return false;
}

// Capture records the statistics of a half input with f32 parameters as half, but libtorch's
// kernels write and read them as f32.
void correct_statistics(Graph& graph) {
  const auto is_read_by_backward = [](const Value* statistic) {
    return statistic->exits().empty() && std::ranges::all_of(statistic->users(), [](Node* user) {
             return user->op().family() == "aten.native_layer_norm_backward";
           });
  };
  for (const Node* node : graph.nodes()) {
    if (node->op().family() != "aten.native_layer_norm") continue;
    const Types inferred = infer(node->call());
    for (Value* statistic : std::span(node->results()).subspan(1)) {
      if (statistic == nullptr || !is_read_by_backward(statistic)) continue;
      TensorType type = statistic->type();
      type.dtype = inferred[statistic->index()].value().dtype;
      statistic->set_type(std::move(type));
    }
  }
}

}  // namespace

void recompose(Graph& graph, Engine& engine, const std::vector<std::string>& wanted,
               bool is_as_captured) {
  const std::string text =
      built_in_rules(families(wanted), is_as_captured && !hides_arithmetic_from_autograd(graph));
  if (text.empty()) return;
  engine.recompose(text);
  restore_upsampling_factors(graph);
}

void keep_whole(Graph& graph, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (graph.ops().overloads(name).empty() && !other_names().contains(op_family(name)))
      in_context([] { return "cannot keep it"; }, [&] { graph.ops().get(name); });
  }
  const auto kept_by_capture = families(graph.keep);
  graph.keep.insert(graph.keep.end(), names.begin(), names.end());
  for (const std::string& op : families(graph.keep)) {
    if (!kept_by_capture.contains(op) && has_pieces_of(graph, op)) {
      fail<UnsupportedError>(
          "cannot keep '{0}': PyTorch decomposed it during capture, and no rule puts those pieces "
          "together\n  help: export the model with keep=[\"{0}\"]",
          op);
    }
    for (std::string& companion : companions(op)) {
      if (graph.ops().find(companion) != nullptr && std::ranges::count(graph.keep, companion) == 0)
        graph.keep.push_back(std::move(companion));
    }
  }
  if (std::ranges::count(graph.keep, "aten.native_layer_norm_backward") > 0)
    correct_statistics(graph);
}

}  // namespace graphopt::rules
