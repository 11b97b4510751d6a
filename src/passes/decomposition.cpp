// Takes each node down to what a target runs. In order of resort: the target's own entries, the
// op's kernels, its formula or decomposition, its expansion into more basic ops, and libtorch.
#include "passes/decomposition.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "graphopt/target.h"
#include "ops/cpu_routines.h"
#include "support/format.h"
#include "targets/descent.h"
#include "targets/kernels.h"
#include "targets/opsets.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

bool is_kept(const Graph& graph, const Op& op) {
  return std::ranges::any_of(graph.keep, [&](const std::string& name) {
    const std::vector<const Op*> named = graph.ops().overloads(name);
    return std::ranges::find(named, &op) != named.end();
  });
}

bool is_internal_copy(const Op& op) { return op.name() == "graphopt.copy.default"; }

// Whether graphopt's own decomposition or lowering can handle the node.
bool is_covered(const Node& node) {
  const Op& op = node.op();
  if (!op.lower && !op.decompose) return false;
  const auto computes = [&](const Value* value) {
    return value == nullptr || (is_native(value->type().dtype) &&
                                (op.traits.pointwise || !is_float8(value->type().dtype)));
  };
  const bool only_moves = op.traits.view || is_internal_copy(op);
  if (!only_moves && !(std::ranges::all_of(node.operands(), computes) &&
                       std::ranges::all_of(node.results(), computes))) {
    return false;
  }
  try {
    if (node.has_recorded_types) static_cast<void>(infer(node.call()));
    return !op.covers || op.covers(node.call());
  } catch (const UnsupportedError&) {
    return false;
  }
}

Value* retyped(Value* value, const TensorType& type) {
  if (value->type() != type) value->producer()->has_recorded_types = true;
  value->set_type(type);
  return value;
}

class Decomposer {
 public:
  Decomposer(Graph& graph, const Target& target, std::vector<Node*> nodes)
      : graph_(graph), target_(target), pending_(std::move(nodes)) {
    std::ranges::reverse(pending_);
  }

  void spell_out_formulas(const std::function<bool(const Op&)>& is_chosen) {
    while (!pending_.empty()) {
      Node& node = *pending_.back();
      pending_.pop_back();
      first_new_value_ = graph_.value_count();
      if (node.op().formula && is_chosen(node.op()))
        in_context([&] { return describe(node); }, [&] { spell_out(node); });
    }
  }

  void run() {
    while (!pending_.empty()) {
      Node& node = *pending_.back();
      pending_.pop_back();
      if (!node.is_opaque) in_context([&] { return describe(node); }, [&] { take_down(node); });
    }
    eliminate_dead_code(graph_);
    descent_.refuse_dead_ends(target_.name);
  }

 private:
  struct Policy {
    std::vector<const NativeOp*> natives;
    bool is_forbidden = false;
    bool is_kept = false;
  };

  const Policy& policy_for(const Op& op) {
    const auto [found, is_new] = policies_.try_emplace(&op);
    if (is_new) {
      found->second = {targets::natives_with_kernels(target_, op), targets::forbids(target_, op),
                       is_kept(graph_, op)};
    }
    return found->second;
  }

  void take_down(Node& node) {
    const Op& op = node.op();
    const Policy& policy = policy_for(op);
    const bool covered = is_covered(node) && !(ops::has_only_a_cpu_routine(op) &&
                                               targets::backend_of(target_) == "cuda");
    first_new_value_ = graph_.value_count();
    if (policy.is_forbidden) descent_.note_refusal(node, "it is forbidden");
    for (const NativeOp* native : policy.natives) {
      const bool stays = native->kernel.empty() && !native->build;
      if (stays && policy.is_forbidden && !native->function) continue;
      if (native->is_generated && !(covered && !op.decompose)) continue;
      if (!descent_.has_taken(node, native) && give(node, *native, stays, covered)) return;
    }
    if (op.formula && !op.is_registered && !policy.is_kept) return spell_out(node);
    if (covered && policy.is_kept) descent_.note_refusal(node, "it is kept whole");
    if (covered && !policy.is_kept && (decompose(node) || expand(node))) return;
    if (covered && !policy.is_kept && op.decompose && op.lower && targets::generates(target_, op))
      return;
    node.is_opaque = true;
    const bool is_custom = !op.is_torch_builtin() && !op.lower;
    if (policy.is_forbidden || !(is_custom || targets::has_fallback(target_)))
      descent_.add_dead_end(node);
  }

  bool give(Node& node, const NativeOp& native, bool stays, bool covered) {
    Builder builder(node);
    auto outcome = targets::offer(builder, node, native);
    if (const auto* objection = std::get_if<std::string>(&outcome)) {
      descent_.note_refusal(node, *objection);
      return false;
    }
    auto& args = std::get<std::vector<Arg>>(outcome);
    if (stays && args == node.args()) {
      // A view is only an address, whichever target takes it.
      node.is_opaque = !native.is_generated && !(covered && node.op().traits.view);
      return true;
    }
    replace(builder, node, targets::hand_over(builder, node, native, std::move(args)), &native);
    return true;
  }

  void spell_out(Node& node) {
    Builder builder(node);
    const std::vector<Value*> results = node.op().formula(builder, node.call());
    for (const Value* result : node.results()) {
      const TensorType& found = results.at(result->index())->type();
      if (!std::ranges::equal(found.sizes, result->type().sizes, {}, &Sym::example, &Sym::example))
        fail("its formula gives {}, but the op is declared to give {}", found, result->type());
    }
    replace(builder, node, results, &node.op());
  }

  bool decompose(Node& node) {
    if (!node.op().decompose) return false;
    Builder builder(node);
    const std::vector<Value*> replacements = node.op().decompose(builder, node.call());
    const auto is_served = [&](const Value* result) {
      if (result == nullptr || !result->is_used()) return true;
      const Value* replacement = replacements.at(result->index());
      return replacement != nullptr &&
             replacement->type().numel().example() == result->type().numel().example();
    };
    if (replacements.empty() || !std::ranges::all_of(node.results(), is_served)) return false;
    replace(builder, node, replacements, &node.op());
    return true;
  }

  bool expand(Node& node) {
    const Expansion& expansion = node.op().expand;
    // An op's pieces may lead back to the op, which must not expand again.
    if (!expansion || descent_.has_taken(node, &expansion)) return false;
    Builder builder(node);
    const std::vector<Value*> replacements = expansion(builder, node.call());
    if (replacements.empty()) return false;
    replace(builder, node, replacements, &expansion, expansion.fit() == Expansion::Fit::Exact);
    return true;
  }

  void replace(Builder& builder, Node& node, const std::vector<Value*>& replacements,
               const void* way, bool is_exact = false) {
    for (Value* result : node.results()) {
      if (result == nullptr || !result->is_used()) continue;
      Value* built = replacements[result->index()];
      Value* replacement = is_exact ? retyped(built, result->type())
                                    : conform(builder, built, *result, first_new_value_);
      replacement->set_name(result->name());
      graph_.replace_uses(result, replacement);
    }
    graph_.erase(node);
    for (Node* piece : std::views::reverse(builder.added())) {
      descent_.add_piece(*piece, node, way);
      pending_.push_back(piece);
    }
  }

  Graph& graph_;
  const Target& target_;
  std::vector<Node*> pending_;
  std::unordered_map<const Op*, Policy> policies_;
  targets::Descent descent_;
  size_t first_new_value_ = 0;
};

}  // namespace

Value* conform(Builder& builder, Value* replacement, const Value& original,
               size_t first_new_value) {
  const TensorType& type = original.type();
  if (replacement->type() == type &&
      std::cmp_greater_equal(replacement->base()->id(), first_new_value))
    return replacement;
  if (replacement->type().rank() != type.rank())
    replacement = builder.reshape(replacement, type.sizes);
  return retyped(builder.copy_as(replacement, type), type);
}

void decompose_for(Graph& graph, const Target& target) {
  targets::declare_ops(target, graph.ops());
  Decomposer(graph, target, graph.nodes()).run();
}

void decompose_additions(Graph& graph, const Target& target,
                         const std::vector<Node*>& partitioned) {
  const std::unordered_set<const Node*> settled(partitioned.begin(), partitioned.end());
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [&](const Node* node) {
    return settled.contains(node) && !is_internal_copy(node->op());
  });
  Decomposer(graph, target, std::move(nodes)).run();
}

void spell_out_formulas(Graph& graph, const std::function<bool(const Op&)>& is_chosen) {
  Decomposer(graph, *cpu_target(), graph.nodes()).spell_out_formulas(is_chosen);
}

void expand_internal_ops(Graph& graph, const Target& target) {
  const std::shared_ptr<const Target> strict = targets::without_internal_ops(target);
  std::vector<Node*> nodes = graph.nodes();
  std::erase_if(nodes, [&](const Node* node) { return !node->op().is_internal(); });
  Decomposer(graph, *strict, std::move(nodes)).run();
}

void leave_whole(Graph& graph) {
  for (Node* node : graph.nodes()) node->is_opaque = node->is_opaque || !is_covered(*node);
}

void decompose(Graph& graph) { decompose_for(graph, *cpu_target()); }

}  // namespace graphopt
