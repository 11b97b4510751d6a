#include "passes/gpu_attention.h"

#include <algorithm>
#include <optional>

#include "graphopt/passes.h"
#include "ops/attention_formula.h"
#include "ops/gpu_attention.h"
#include "passes/decomposition.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

using Values = std::vector<Value*>;

constexpr std::string_view kCpuAttention = "aten._scaled_dot_product_flash_attention_for_cpu";

void replace(Builder& builder, Node& node, const Values& replacements) {
  Graph& graph = builder.graph();
  for (size_t i = 0; i < std::min(node.results().size(), replacements.size()); ++i) {
    Value* result = node.result(i);
    if (result != nullptr && result->is_used())
      graph.replace_uses(result, conform(builder, replacements[i], *result, 0));
  }
}

// Adds the backward nodes that read the value. Returns whether nothing else does.
bool collect_backwards(const Value& value, std::vector<Node*>& found) {
  bool is_all = value.exits().empty();
  for (Node* user : value.users()) {
    if (ops::is_gpu_attention_backward(user->op())) {
      if (std::ranges::count(found, user) == 0) found.push_back(user);
    } else {
      is_all = user->is_view() && collect_backwards(*user->result(), found) && is_all;
    }
  }
  return is_all;
}

// A forward node, and the nodes that differentiate it.
class Site {
 public:
  // Nothing if something else needs what only PyTorch's kernel gives.
  static std::optional<Site> of(Node& forward) {
    const Call call = forward.call();
    const Shape& query = call.type("query").sizes;
    const Shape& key = call.type("key").sizes;
    // Flash attention alone aligns a causal mask with the last key.
    const bool is_flash = !call.op().schema.find("attn_bias");
    if (call.flag("return_debug_mask") || query[0] != key[0] ||
        !(call.real("dropout_p").example() < 1) ||
        (is_flash && call.flag("is_causal") && query[2] != key[2]))
      return std::nullopt;
    Site site(forward);
    for (const Value* result : std::span(forward.results()).subspan(1)) {
      if (result == nullptr || collect_backwards(*result, site.backwards_)) continue;
      if (result->index() > 1 || result->type().numel() != product(ops::part(query, 0, 3)))
        return std::nullopt;
      site.gives_logsumexp_ = true;
    }
    const auto is_paired = [&](const Node* backward) {
      return backward->call().value("logsumexp")->base() == forward.result(1) &&
             backward->call().value("philox_seed")->base()->producer() == &forward;
    };
    return std::ranges::all_of(site.backwards_, is_paired) ? std::optional(site) : std::nullopt;
  }

  [[nodiscard]] bool differentiates_bias() const {
    return std::ranges::any_of(backwards_, [](const Node* backward) {
      return backward->results().size() > 3 && backward->result(3) != nullptr &&
             backward->result(3)->is_used();
    });
  }

  void use_own_op() const {
    Builder builder(*forward_);
    const Arg seed = forward_->draws() ? builder.call("graphopt.random_key", {}) : Arg();
    const auto with_settings = [&](std::vector<Arg> operands, const Call& call) {
      return ops::joined(std::move(operands), {call.arg("attn_bias"), seed, call.arg("scale"),
                                               call.arg("dropout_p"), call.arg("is_causal")});
    };
    const Call call = forward_->call();
    const Values results =
        builder.add("graphopt.flash_attention", with_settings(factors(call), call))->results();
    for (Node* backward : backwards_) {
      Builder there(*backward);
      replace(there, *backward,
              there
                  .add("graphopt.flash_attention_backward",
                       with_settings(backward_operands(*backward, results[1]), backward->call()))
                  ->results());
    }
    finish(builder, results);
  }

  void use_formula() const {
    Builder builder(*forward_);
    const Call call = forward_->call();
    Value* dropout = nullptr;
    if (forward_->draws()) {
      const Shape scores = ops::replaced(call.type("query").sizes, 3, call.type("key").sizes[2]);
      Value* ones = builder.call("aten.ones", {scores}, {{"dtype", DType::F32}});
      dropout = builder.call("aten.native_dropout", {ones, call.arg("dropout_p"), true});
    }
    const auto apply = [&](auto formula, Builder& where, const std::string& name,
                           std::vector<Arg> operands, const Call& given) {
      const Op& op = where.graph().ops().get(name);
      const std::vector<Arg> args =
          op.schema.bind(ops::joined(std::move(operands), {0.0, given.arg("is_causal")}),
                         {{"attn_mask", given.arg("attn_bias")}, {"scale", given.arg("scale")}});
      return formula({where, {where.graph(), op, args}}, dropout);
    };
    const std::string name(kCpuAttention);
    const Values results = apply(ops::attention_by_formula, builder, name, factors(call), call);
    for (Node* backward : backwards_) {
      Builder there(*backward);
      replace(there, *backward,
              apply(ops::attention_gradients_by_formula, there, name + "_backward",
                    backward_operands(*backward, results[1]), backward->call()));
    }
    finish(builder, results);
  }

 private:
  explicit Site(Node& forward) : forward_(&forward) {}

  static std::vector<Arg> factors(const Call& call) {
    return {call.arg("query"), call.arg("key"), call.arg("value")};
  }

  static std::vector<Arg> backward_operands(const Node& backward, Value* logsumexp) {
    const Call call = backward.call();
    return ops::joined(ops::joined({backward.args()[0]}, factors(call)),
                       {call.arg("out"), logsumexp});
  }

  void finish(Builder& builder, Values results) const {
    results.resize(gives_logsumexp_ ? 2 : 1);
    replace(builder, *forward_, results);
  }

  Node* forward_;
  std::vector<Node*> backwards_;
  bool gives_logsumexp_ = false;
};

}  // namespace

void replace_gpu_attention(Graph& graph, const Target& target, bool may_call_libtorch) {
  const bool has_own_op = targets::generates(target, graph.ops().get("graphopt.flash_attention"));
  for (Node* node : graph.nodes()) {
    const Op& op = node->op();
    if (!ops::is_gpu_attention(op)) continue;
    const bool is_listed =
        std::ranges::any_of(targets::natives_for(target, op),
                            [](const NativeOp* native) { return !native->is_generated; });
    const bool falls_back =
        may_call_libtorch && targets::has_fallback(target) && !targets::forbids(target, op);
    const bool is_kept = std::ranges::any_of(
        graph.keep, [&](const std::string& name) { return targets::names(name, op); });
    if (is_listed || falls_back || is_kept) continue;
    if (const std::optional<Site> site = Site::of(*node))
      has_own_op && !site->differentiates_bias() ? site->use_own_op() : site->use_formula();
  }
  eliminate_dead_code(graph);
}

void expand_misplaced_attention(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (!node->op().family().starts_with(kCpuAttention) ||
        node->call().type("query").device == "cpu")
      continue;
    Builder builder(*node);
    replace(builder, *node, node->op().expand(builder, node->call()));
  }
  eliminate_dead_code(graph);
}

}  // namespace graphopt
