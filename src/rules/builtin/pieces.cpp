#include "rules/builtin/pieces.h"

#include <algorithm>
#include <vector>

#include "support/format.h"

namespace graphopt::rules {
namespace {

// No pattern holds a cast of the data, so one that the program asked for stays where it is.

// A rule from its name on, and the backward that it has where the pieces' own can be found.
struct Differentiable {
  std::string_view forward;
  std::string_view backward;
};

constexpr Differentiable kSoftmax = {R"(softmax(x, dim: int):
    highest = either(amax(x, dim, True), aten::max.dim(x, dim, True)[0])
    weights = exp(x - either(highest, highest.detach()))
    total = weights.sum(dim, True)
    match   either(weights / total, weights * reciprocal(total))
    where   x.is_floating_point()
    replace y = _softmax(x, dim, False))",
                                     R"(
    backward dy
    gradient x = _softmax_backward_data(dy, y, dim, x.dtype))"};

constexpr std::string_view kGeluDefinitions = R"(
def half_of_product(x, gate): either(
    x * 0.5 * gate, x * (gate * 0.5), x * gate * 0.5, x / 2 * gate, x * (gate / 2), x * gate / 2)
)";

constexpr Differentiable kGelu = {R"(gelu(x):
    scaled = either(x / sqrt(2), x * sqrt(0.5), x * (1 / sqrt(2)))
    match   half_of_product(x, erf(scaled) + 1)
    where   x.is_floating_point()
    replace gelu(x))",
                                  R"(
    backward dy
    gradient x = gelu_backward(dy, x))"};

constexpr Differentiable kTanhGelu = {R"(tanh_gelu(x):
    cubic = either(x ** 3 * 0.044715, x * x * x * 0.044715, x * 0.044715 * x * x)
    match   half_of_product(x, tanh((x + cubic) * sqrt(2 / 3.141592653589793)) + 1)
    where   x.is_floating_point()
    replace gelu(x, approximate="tanh"))",
                                      R"(
    backward dy
    gradient x = gelu_backward(dy, x, approximate="tanh"))"};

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

constexpr Differentiable kNativeLayerNorm = {
    R"(native_layer_norm(x, w: Tensor?, b: Tensor?, dims: List, eps: Scalar):
    centered = x - either(x.mean(dims, True), var_mean(x, dims, correction=0, keepdim=True)[1])
    variance = either(
        mean_square(centered, dims),
        x.var(dims, correction=0, keepdim=True),
        var_mean(x, dims, correction=0, keepdim=True)[0])
    match   over_root(centered, variance + eps) * w + b
    where   are_trailing(x, dims) and is_parameter(w, x, dims) and is_parameter(b, x, dims)
    y, average, scale = native_layer_norm(x, trailing(x, dims), w, b, eps)
    replace y)",
    R"(
    backward dy
    gradient x, w, b = native_layer_norm_backward(
        dy, x, trailing(x, dims), average, scale, w, b, [True, not w == None, not b == None]))"};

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

}  // namespace

std::string built_in_rules(const OpNames& wanted, bool replaces_backward) {
  std::string text;
  const auto spelled = [&](const Differentiable& rule) {
    std::string plain = fmt::format("rule {}\n", rule.forward);
    if (!replaces_backward) return plain;
    return fmt::format("rule differentiated_{}{}\n{}", rule.forward, rule.backward, plain);
  };
  const auto add = [&](std::initializer_list<std::string_view> ops, std::string_view rules) {
    if (std::ranges::any_of(ops, [&](std::string_view op) { return wanted.contains(op); }))
      text += rules;
  };
  add({"aten.softmax", "aten._softmax"}, spelled(kSoftmax));
  add({"aten.gelu"}, kGeluDefinitions);
  add({"aten.gelu"}, spelled(kGelu) + spelled(kTanhGelu));
  add({"aten.linear"}, kLinear);
  add({"aten.matmul"}, kMatmul);
  add({"aten.scaled_dot_product_attention"}, kAttention);
  add({"aten.layer_norm", "aten.native_layer_norm", "aten.rms_norm"}, kNormDefinitions);
  // A layer norm holds an RMS norm, so it goes first.
  add({"aten.layer_norm", "aten.native_layer_norm"}, spelled(kNativeLayerNorm));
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

}  // namespace graphopt::rules
