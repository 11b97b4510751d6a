#include "ops/attention_formula.h"

#include <limits>

namespace graphopt::ops {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Var times(const Var& a, const Var& b) { return a("aten.matmul", {b}); }
Var flipped(const Var& a) { return a("aten.transpose.int", {2, 3}); }

Shape grouped_sizes(const Operands& x, const char* name) {
  const Shape& sizes = x.type(name).sizes;
  return {sizes[0], sizes[1], floordiv(x.type("query").sizes[1], sizes[1]), sizes[2], sizes[3]};
}

Var ungrouped(const Operands& x, const char* name) {
  const Sym& heads = x.type("query").sizes[1];
  if (x.type(name).sizes[1] == heads) return x.wide(name);
  return x.wide(name)("aten.unsqueeze", {2})("aten.expand", {grouped_sizes(x, name)})
      .reshape(replaced(x.type(name).sizes, 1, heads));
}

Var regrouped(const Operands& x, const Var& gradient, const char* name) {
  if (gradient.sizes() == x.type(name).sizes) return gradient;
  return gradient.reshape(grouped_sizes(x, name))("aten.sum.dim_IntList", {2});
}

// What both formulas start from.
struct Factors {
  Var query, key, value;
  Real scale;

  explicit Factors(const Operands& x)
      : query(x.wide("query")),
        key(ungrouped(x, "key")),
        value(ungrouped(x, "value")),
        scale(x.has("scale") ? x.real("scale")
                             : 1.0 / Real(Real::Kind::Sqrt, {Real(query.sizes()[3])})) {}

  [[nodiscard]] Var scores(const Operands& x) const {
    const Var all = (times(query, flipped(key)) * scale).plus_optional(x.wide("attn_mask"));
    if (!x.flag("is_causal")) return all;
    return all.where(all.positions(3)("aten.le.Tensor", {all.positions(2)}), kHidden);
  }
};

}  // namespace

// A row that is wholly hidden has no weights, and a logsumexp of 0.
std::vector<Value*> attention_by_formula(const Operands& x, Value* dropout) {
  const Factors a(x);
  const Var scores = a.scores(x);
  const Var peak = scores.amax({3});
  const Var is_seen = differs(peak, kHidden);
  const Var shift = peak.where(is_seen, 0);
  const Var weights = (scores - shift)("aten.exp");
  const Var total = weights.sum({3}).where(is_seen, 1);
  return {times((weights / total).times_optional(scores.with(dropout)), a.value),
          (total("aten.log") + shift)("aten.squeeze.dim", {3})};
}

std::vector<Value*> attention_gradients_by_formula(const Operands& x, Value* dropout) {
  const Factors a(x);
  const Var gradient = x.wide("grad_out");
  const Var kept = gradient.with(dropout);
  const Var weights = (a.scores(x) - x["logsumexp"]("aten.unsqueeze", {3}))("aten.exp");
  const Var of_weights = times(gradient, flipped(a.value)).times_optional(kept);
  const Var of_scores = weights * (of_weights - (gradient * x.wide("out")).sum({3}));
  const Var of_products = of_scores * a.scale;
  return {times(of_products, a.key), regrouped(x, times(flipped(of_products), a.query), "key"),
          regrouped(x, times(flipped(weights.times_optional(kept)), gradient), "value"), of_scores};
}

}  // namespace graphopt::ops
