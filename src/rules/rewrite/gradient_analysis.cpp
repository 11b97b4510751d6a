// Finds the flow of gradients in a graph as it was captured.
//
// Autograd gives each differentiable op a sequence number, runs their derivatives from the last to
// the first, and adds up what arrives for a tensor in that order. So a tensor's gradient can be
// taken apart, one addition at a time, into a part for each use of the tensor. Each part is checked
// against the number of the op that it should come from, and where one differs nothing is known.
#include <algorithm>
#include <ranges>

#include "autodiff/derivative.h"
#include "ops/collectives.h"
#include "rules/rewrite/gradient_flow.h"

namespace graphopt::rules {

class GradientFlow::Analysis {
 public:
  Analysis(Graph& graph, GradientFlow& flow)
      : graph_(graph), flow_(flow), derivatives_(flow.derivatives_), uses_(graph.value_count()) {
    flow.is_known_.assign(graph.value_count(), true);
    find_constants();
    const std::vector<Node*> nodes = graph.nodes();
    for (const Node* node : nodes)
      flow.next_sequence_ = std::max(flow.next_sequence_, node->origin.sequence + 1);
    for (Node* node : nodes) {
      if (waits_within_a_step(*node)) flow.renumber(*node);
      const int64_t sequence = node->origin.sequence;
      if (node->phase == Phase::Backward) {
        if (first_backward_ == nullptr) first_backward_ = node;
        if (sequence >= 0) derivatives_[sequence].push_back(node);
      } else if (sequence >= 0 && derivatives_.try_emplace(sequence).second) {
        // An op without a derivative repeats the number of the last op with one.
        differentiable_.push_back(node);
        leaders_[sequence] = node;
      } else {
        (sequence < 0 ? unnumbered_ : followers_).push_back(node);
      }
    }
    // The first op has no number to repeat.
    if (!differentiable_.empty() &&
        std::ranges::none_of(differentiable_[0]->operands(), [&](const Value* operand) {
          return operand->producer() != nullptr ||
                 (operand->kind() == Value::Kind::Input &&
                  std::ranges::count(graph.exits(Exit::Kind::Gradient), operand->index(),
                                     &Exit::input) > 0);
        })) {
      differentiable_.erase(differentiable_.begin());
    }
  }

  void run() {
    find_uses();
    for (int exit = 0; exit < std::ssize(graph_.exits()); ++exit) {
      const Exit gradient = graph_.exits()[exit];
      if (gradient.kind != Exit::Kind::Gradient) continue;
      Node* total = tap(gradient.value);
      graph_.set_exit_value(exit, total->result());
      take_apart(*graph_.inputs()[gradient.input].value, *total);
    }
    for (const Node* node : differentiable_) follow_results(*node);
    for (const Node* node : unnumbered_) forget_results(*node);
    for (const Node* node : followers_) {
      if (completes_write_to_view(*node)) forget_write(*node);
    }
    // A part that no derivative vouches for is only as certain as the gradient that it passes on.
    for (const auto& [value, use] : std::views::reverse(passed_on_)) {
      if (!std::ranges::all_of(use->results(), [&](const Value* r) {
            return r == nullptr || flow_.is_known_[r->id()];
          })) {
        forget(*value);
      }
    }
    // One step of autograd may be several nodes, and then the first one's gradient is not found.
    for (const Node* node : followers_) {
      const Node& leader = *leaders_.at(node->origin.sequence);
      if (std::ranges::any_of(leader.results(),
                              [&](const Value* result) {
                                return result != nullptr && !flow_.is_known_[result->id()];
                              }) ||
          (node->is_view() && !node->op().traits.detaches &&
           !flow_.is_known_[node->operands()[0]->id()]))
        forget_results(*node);
    }
  }

 private:
  static bool has_gradient(const Value* value) {
    return value != nullptr && autodiff::is_differentiable(value->type().dtype);
  }

  // DTensor starts a collective and waits for it in one step. The wait passes its gradient on.
  static bool waits_within_a_step(const Node& node) {
    return node.phase == Phase::Forward && node.origin.sequence >= 0 &&
           ops::finishes_collective(node) &&
           node.operands()[0]->producer()->origin.sequence == node.origin.sequence;
  }

  // Autograd differentiates a write to a view in a step without a number. Tracing spells the write
  // as the op, and then nodes that put its result back into the base.
  [[nodiscard]] bool completes_write_to_view(const Node& node) const {
    const Node& leader = *leaders_.at(node.origin.sequence);
    const bool puts_back =
        (node.is_view() && !node.op().traits.detaches) || node.op().family().ends_with("_scatter");
    return puts_back && !leader.is_view() && derivatives_[node.origin.sequence].empty() &&
           std::ranges::count(node.operands(), &leader, &Value::producer) > 0 &&
           !leader.operands().empty() && leader.operands()[0] != leader.operands()[0]->base();
  }

  void forget_write(const Node& completion) {
    const Node& writer = *leaders_.at(completion.origin.sequence);
    forget_results(writer);
    for (Value* operand : writer.operands()) {
      forget(*operand);
      for (; operand != operand->base(); forget(*operand))
        operand = operand->producer()->operands()[0];
    }
  }

  void forget(const Value& value) { flow_.is_known_[value.id()] = false; }

  void find_constants() {
    std::vector<bool>& is_constant = flow_.is_constant_;
    is_constant.assign(graph_.value_count(), true);
    for (const Exit& gradient : graph_.exits(Exit::Kind::Gradient))
      is_constant[graph_.inputs()[gradient.input].value->id()] = false;
    for (const Node* node : graph_.nodes()) {
      if (node->op().traits.factory ||
          std::ranges::all_of(node->operands(),
                              [&](const Value* operand) { return is_constant[operand->id()]; }))
        continue;
      for (const Value* result : node->results()) {
        if (has_gradient(result)) is_constant[result->id()] = false;
      }
    }
  }

  // For each value, the uses that send it a gradient, in the order in which those arrive.
  void find_uses() {
    const std::vector<Exit> outputs = graph_.exits(Exit::Kind::Output);
    for (const Tangent& tangent : graph_.tangents())
      uses_[outputs[tangent.output].value->id()].push_back(nullptr);
    const std::unordered_set<const Node*> differentiable(differentiable_.begin(),
                                                         differentiable_.end());
    for (const Node* node : std::views::reverse(differentiable_)) {
      if (derivatives_[node->origin.sequence].empty() && used_results(*node).empty()) continue;
      for (const Value* operand : node->operands()) {
        const bool is_constant =
            operand->producer() != nullptr && !differentiable.contains(operand->producer());
        if (has_gradient(operand) && !is_constant) uses_[operand->id()].push_back(node);
      }
    }
  }

  [[nodiscard]] std::vector<const Value*> used_results(const Node& node) const {
    std::vector<const Value*> results;
    std::ranges::copy_if(node.results(), std::back_inserter(results), [&](const Value* result) {
      return result != nullptr && !uses_[result->id()].empty();
    });
    return results;
  }

  void forget_results(const Node& node) {
    for (const Value* result : node.results()) {
      if (has_gradient(result)) forget(*result);
    }
  }

  Node* tap(Value* value) {
    Node* producer = value->producer();
    const bool is_backward = producer != nullptr && producer->phase == Phase::Backward;
    Node* alias =
        Builder(graph_, is_backward ? graph_.next(*producer) : first_backward_, Phase::Backward, {})
            .add("aten.alias", {value});
    if (!is_backward) first_backward_ = alias;
    alias->result()->set_name(value->name());
    return alias;
  }

  // The gradients of a node's results are what its derivative takes from the rest of backward.
  void follow_results(const Node& node) {
    const int64_t sequence = node.origin.sequence;
    const std::vector<Node*> derivative = derivatives_[sequence];
    std::vector<Value*> incoming;
    for (const Node* member : derivative) {
      for (Value* operand : member->operands()) {
        const bool is_own =
            operand->producer() != nullptr && operand->producer()->origin.sequence == sequence;
        if (operand->phase() == Phase::Backward && !is_own &&
            std::ranges::count(incoming, operand) == 0)
          incoming.push_back(operand);
      }
    }
    const std::vector<const Value*> results = used_results(node);
    if (incoming.size() != results.size()) return forget_results(node);
    for (size_t i = 0; i < results.size(); ++i) {
      Node* total = tap(incoming[i]);
      for (Node* member : derivative) redirect(*member, incoming[i], total->result());
      take_apart(*results[i], *total);
    }
  }

  void take_apart(const Value& value, Node& total) {
    const std::vector<const Node*>& uses = uses_[value.id()];
    // The node and the argument that hold each part.
    std::vector<std::pair<Node*, size_t>> holders(uses.size());
    Node* holder = &total;
    for (size_t i = uses.size(); i-- > 1;) {
      holder = holder->args()[0].as<Value*>()->producer();
      if (!is_accumulation(holder)) return forget(value);
      holders[i] = {holder, 1};
    }
    if (uses.empty()) return forget(value);
    holders[0] = {holder, 0};

    flow_.totals_[&value] = &total;
    for (size_t i = 0; i < uses.size(); ++i) {
      const auto [node, index] = holders[i];
      std::vector<Arg> args = node->args();
      Value* part = args[index].as<Value*>();
      Node* part_tap = tap(part);
      args[index] = part_tap->result();
      graph_.set_args(*node, std::move(args));
      flow_.parts_[&value].push_back({uses[i], part_tap});
      if (!std::ranges::equal(part->type().sizes, value.type().sizes, {}, &Sym::example,
                              &Sym::example))
        forget(value);
      if (uses[i] == nullptr) {
        if (part->base()->kind() != Value::Kind::Tangent) forget(value);
        continue;
      }
      flow_.receivers_[uses[i]].push_back(&value);
      // The tap joins the derivative, which gives one to an op that only passes its gradient on.
      const int64_t sequence = part_tap->origin.sequence = uses[i]->origin.sequence;
      derivatives_[sequence].push_back(part_tap);
      if (part->producer() == nullptr || part->producer()->origin.sequence != sequence)
        passed_on_.emplace_back(&value, uses[i]);
    }
  }

  static bool is_accumulation(const Node* node) {
    return node != nullptr && node->phase == Phase::Backward && node->origin.sequence < 0 &&
           node->op().name() == "aten.add.Tensor" && node->operands().size() == 2;
  }

  Graph& graph_;
  GradientFlow& flow_;
  Node* first_backward_ = nullptr;
  std::vector<const Node*> differentiable_;
  std::vector<const Node*> unnumbered_;
  std::vector<const Node*> followers_;  // they repeat the number of a leader
  std::unordered_map<int64_t, const Node*> leaders_;
  std::unordered_map<int64_t, std::vector<Node*>>& derivatives_;
  std::vector<std::vector<const Node*>> uses_;
  std::vector<std::pair<const Value*, const Node*>> passed_on_;
};

GradientFlow::GradientFlow(Graph& graph) : graph_(graph) { Analysis(graph, *this).run(); }

}  // namespace graphopt::rules
