#include "rules/recomposition.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "rules/calls.h"
#include "rules/engine.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// No pattern holds a cast of the data, so one that the program asked for stays where it is.

constexpr std::string_view kSoftmax = R"(
rule softmax(x, dim: int):
    weights = exp(x - either(amax(x, dim, True), aten::max.dim(x, dim, True)[0]))
    total = weights.sum(dim, True)
    match   either(weights / total, weights * reciprocal(total))
    where   x.is_floating_point()
    replace _softmax(x, dim, False)
)";

constexpr std::string_view kGelu = R"(
def half_of_product(x, gate): either(
    x * 0.5 * gate, x * (gate * 0.5), x * gate * 0.5, x / 2 * gate, x * (gate / 2), x * gate / 2)

rule gelu(x):
    scaled = either(x / sqrt(2), x * sqrt(0.5), x * (1 / sqrt(2)))
    match   half_of_product(x, erf(scaled) + 1)
    where   x.is_floating_point()
    replace gelu(x)

rule gelu_tanh(x):
    cubic = either(x ** 3 * 0.044715, x * x * x * 0.044715, x * 0.044715 * x * x)
    match   half_of_product(x, tanh((x + cubic) * sqrt(2 / 3.141592653589793)) + 1)
    where   x.is_floating_point()
    replace gelu(x, approximate="tanh")
)";

constexpr std::string_view kLinear = R"(
rule linear(x, w: [n, k], b: Tensor?):
    match   x @ w.T + b
    where   b == None or (b.shape == [n] and b.dtype == x.dtype)
    replace aten::linear.default(x, w, b)
)";

constexpr std::string_view kMatmul = R"(
rule matmul(a, b):
    match   a @ b
    replace aten::matmul.default(a, b)
)";

constexpr std::string_view kAttention = R"(
rule attention(q, k, v, mask: Tensor?, is_causal: Any, scale: Scalar?):
    match   scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale)
    replace aten::scaled_dot_product_attention.default(
        q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=q.size(1) != k.size(1))
)";

// `dims` must be the last few, and a weight or a bias must have just their sizes. Any other is left
// outside the op.
constexpr std::string_view kNormDefinitions = R"(
def mean_square(x, dims): either(x ** 2, x * x).mean(dims, True)
def over_root(x, power): either(x * rsqrt(power), x / sqrt(power))
def trailing(x, dims): x.shape[x.ndim - len(dims):]
def are_trailing(x, dims): (
    dims == [-1] or dims == [-2, -1] or dims == [-1, -2] or
    dims == [-3, -2, -1] or dims == [-1, -2, -3]) and x.is_floating_point()
def is_parameter(p, x, dims): p == None or (p.shape == trailing(x, dims) and p.dtype == x.dtype)
)";

constexpr std::string_view kRmsNorm = R"(
rule rms_norm(x, w: Tensor?, dims: List, eps: Scalar):
    match   over_root(x, mean_square(x, dims) + eps) * w
    where   are_trailing(x, dims) and is_parameter(w, x, dims)
    replace rms_norm(x, trailing(x, dims), w, eps)
)";

constexpr std::string_view kNativeLayerNorm = R"(
rule native_layer_norm(x, w: Tensor?, b: Tensor?, dims: List, eps: Scalar):
    centered = x - either(x.mean(dims, True), var_mean(x, dims, correction=0, keepdim=True)[1])
    variance = either(
        mean_square(centered, dims),
        x.var(dims, correction=0, keepdim=True),
        var_mean(x, dims, correction=0, keepdim=True)[0])
    match   over_root(centered, variance + eps) * w + b
    where   are_trailing(x, dims) and is_parameter(w, x, dims) and is_parameter(b, x, dims)
    replace layer_norm(x, trailing(x, dims), w, b, eps)
)";

constexpr std::string_view kLayerNorm = R"(
rule layer_norm(x, shape: List, w: Tensor?, b: Tensor?, eps: Scalar):
    match   layer_norm(x, shape, w, b, eps)
    replace aten::layer_norm.default(x, shape, w, b, eps)
)";

// Each dim is indexed by `(arange(size) + offset) * step`. The op is given the step's inverse as
// its factor, unless the sizes alone give that step.
std::string upsampling_rules(std::string_view op, int dims, double offset) {
  const auto each = [&](std::string_view text, std::string_view separator = ", ") {
    std::vector<std::string> parts;
    for (int d = 0; d < dims; ++d) {
      std::string views;
      for (int later = d + 1; later < dims; ++later) views += ".unsqueeze(-1)";
      parts.push_back(fmt::format(fmt::runtime(text), d, offset, views));
    }
    return fmt::format("{}", fmt::join(parts, separator));
  };
  constexpr std::string_view kRules = R"(
rule {op}{kind}(x: [n, c, {inputs}], {captures}):
    match   _unsafe_index(x, [None, None, {indices}])
    where   {condition}
    replace {op}(x, [{outputs}], {factors})

rule {op}_backward{kind}(g: [n, c, {outputs}], {input_captures}, {steps}):
    match   _unsafe_index_put(new_zeros(_, [n, c, {inputs}], dtype=_),
                              [None, None, {indices}], g, True)
    in      forward, backward
    where   {condition}
    replace {op}_backward(g, [{outputs}], [n, c, {inputs}], {factors})
)";
  const auto variant = [&](const char* kind, const std::string& condition,
                           const std::string& factors) {
    return fmt::format(
        kRules, fmt::arg("op", op), fmt::arg("kind", kind), fmt::arg("condition", condition),
        fmt::arg("factors", factors), fmt::arg("inputs", each("i{0}")),
        fmt::arg("outputs", each("o{0}")), fmt::arg("input_captures", each("i{0}: int")),
        fmt::arg("captures", each("o{0}: int, step{0}: Scalar")),
        fmt::arg("steps", each("step{0}: Scalar")),
        fmt::arg("indices", each("((arange(o{0}, dtype=f32) + {1}) * step{0}).to(int64){2}")));
  };
  return variant("_to_size", each("step{0} == i{0} / o{0}", " and "), each("None")) +
         variant("_by_factor", "True", each("1 / step{0}"));
}

// Capture writes the step for a factor as `size / (factor * size)`, of which this is the inverse.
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
    if (node->op().name().find("upsample_nearest") == std::string::npos) continue;
    std::vector<Arg> args = node->args();
    for (Arg& arg : args) {
      if (arg.is<Real>()) arg = without_size(arg.as<Real>());
    }
    graph.set_args(*node, std::move(args));
  }
}

// "aten.gelu" for any spelling of any of its overloads.
std::string family_of(const std::string& name) {
  const std::string full = canonical_op_name(name);
  return full.substr(0, full.rfind('.'));
}

std::set<std::string, std::less<>> families(const std::vector<std::string>& names) {
  std::set<std::string, std::less<>> found;
  for (const std::string& name : names) found.insert(family_of(name));
  return found;
}

std::string rules_for(const std::set<std::string, std::less<>>& wanted) {
  std::string text;
  const auto add = [&](std::initializer_list<std::string_view> ops, std::string_view rules) {
    if (std::ranges::any_of(ops, [&](std::string_view op) { return wanted.contains(op); }))
      text += rules;
  };
  add({"aten.softmax", "aten._softmax"}, kSoftmax);
  add({"aten.gelu"}, kGelu);
  add({"aten.linear"}, kLinear);
  add({"aten.matmul"}, kMatmul);
  add({"aten.scaled_dot_product_attention"}, kAttention);
  add({"aten.layer_norm", "aten.native_layer_norm", "aten.rms_norm"}, kNormDefinitions);
  // A layer norm holds an RMS norm, so it goes first.
  add({"aten.layer_norm", "aten.native_layer_norm"}, kNativeLayerNorm);
  add({"aten.layer_norm"}, kLayerNorm);
  add({"aten.rms_norm"}, kRmsNorm);
  for (const int dims : {1, 2, 3}) {
    for (const auto& [stem, offset] :
         {std::pair("upsample_nearest", 0.0), {"_upsample_nearest_exact", 0.5}}) {
      const std::string op = fmt::format("{}{}d", stem, dims);
      add({"aten." + op}, upsampling_rules(op, dims, offset));
    }
  }
  return text;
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

// Whether the graph has a node that only the decomposition of such an op leaves.
bool has_pieces_of(const Graph& graph, std::string_view op) {
  const bool upsamples = op.find("upsample") != std::string_view::npos;
  return std::ranges::any_of(graph.nodes(), [&](const Node* node) {
    if (node->phase != Phase::Forward) return false;
    if (family(node->op()) == "aten._safe_softmax")
      return op == "aten.scaled_dot_product_attention";
    if (!upsamples || family(node->op()) != "aten._unsafe_index") return false;
    // Only a filter that blends its taps reads one tensor several times.
    const Value* source = node->operands()[0];
    const bool blends = std::ranges::count(source->users(), &node->op(),
                                           [](const Node* user) { return &user->op(); }) > 1;
    return op.ends_with(fmt::format("{}d", source->type().rank() - 2)) &&
           blends == (op.find("nearest") == std::string_view::npos);
  });
}

}  // namespace

void recompose(Graph& graph, const std::vector<std::string>& wanted) {
  const std::string text = rules_for(families(wanted));
  if (text.empty()) return;
  // The graph owns the table, and outlives these rules.
  RuleSet rules(std::shared_ptr<OpTable>(std::shared_ptr<OpTable>(), &graph.ops()));
  rules.parse(text, "<built-in rules>");
  Engine(graph, rules, {}).rewrite();
  restore_upsampling_factors(graph);
}

void keep_whole(Graph& graph, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (graph.ops().overloads(name).empty() && !other_names().contains(family_of(name)))
      in_context([] { return "cannot keep it"; }, [&] { graph.ops().get(name); });
  }
  const auto kept_by_capture = families(graph.keep);
  graph.keep.insert(graph.keep.end(), names.begin(), names.end());
  recompose(graph, graph.keep);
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
}

}  // namespace graphopt::rules
