#include "rules/rewrite/gradient_flow.h"

#include <algorithm>
#include <ranges>

#include "graphopt/builder.h"
#include "rules/rewrite/editing.h"

namespace graphopt::rules {

class GradientFlow::Analysis {
 public:
  Analysis(Graph& graph, GradientFlow& flow)
      : graph_(graph), flow_(flow), uses_(graph.value_count()) {
    for (Node* node : graph.nodes()) {
      const int64_t sequence = node->origin.sequence;
      if (node->phase == Phase::Backward) {
        if (first_backward_ == nullptr) first_backward_ = node;
        if (sequence >= 0) derivatives_[sequence].push_back(node);
      } else if (sequence >= 0 && derivatives_.try_emplace(sequence).second) {
        // An op without a derivative repeats the number of the last op with one.
        differentiable_.push_back(node);
      } else if (sequence < 0) {
        unnumbered_.push_back(node);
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
    // A part that no derivative vouches for is only as certain as the gradient that it passes on.
    for (const auto& [value, use] : std::views::reverse(passed_on_)) {
      if (!std::ranges::all_of(
              use->results(), [&](const Value* r) { return r == nullptr || flow_.is_known(*r); })) {
        flow_.forget(*value);
      }
    }
  }

 private:
  static bool has_gradient(const Value* value) {
    return value != nullptr && (is_float(value->type().dtype) || value->type().dtype >= DType::C32);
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
      if (has_gradient(result)) flow_.forget(*result);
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
      if (!is_accumulation(holder)) return flow_.forget(value);
      holders[i] = {holder, 1};
    }
    if (uses.empty()) return flow_.forget(value);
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
        flow_.forget(value);
      if (uses[i] == nullptr) {
        if (part->base()->kind() != Value::Kind::Tangent) flow_.forget(value);
        continue;
      }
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
  std::unordered_map<int64_t, std::vector<Node*>> derivatives_;
  std::vector<std::vector<const Node*>> uses_;
  std::vector<std::pair<const Value*, const Node*>> passed_on_;
};

GradientFlow::GradientFlow(Graph& graph) { Analysis(graph, *this).run(); }

bool GradientFlow::is_known(const Value& value) const { return !unknown_.contains(&value); }

const std::vector<GradientFlow::Part>& GradientFlow::parts(const Value& value) const {
  static const std::vector<Part> none;
  const auto found = parts_.find(&value);
  return found == parts_.end() ? none : found->second;
}

Node* GradientFlow::total(const Value& value) const {
  const auto found = totals_.find(&value);
  return found == totals_.end() || found->second->is_erased() ? nullptr : found->second;
}

void GradientFlow::drop_part(const Value& value, const Node* tap) {
  std::erase_if(parts_[&value], [&](const Part& part) { return part.tap == tap; });
}

std::optional<GradientFlow::Region> GradientFlow::region(const std::vector<Node*>& nodes) const {
  const Region given(nodes.begin(), nodes.end());
  Region region = given;
  std::unordered_set<const Region*> seen;
  for (const Node* node : nodes) {
    const auto found = rewrites_.find(node);
    if (found == rewrites_.end() || !seen.insert(found->second.get()).second) continue;
    for (const Node* member : *found->second) {
      if (!member->is_erased() && member->phase == Phase::Forward && !given.contains(member))
        return std::nullopt;
      region.insert(member);
    }
  }
  return region;
}

void GradientFlow::merge(const std::vector<Node*>& replaced, const std::vector<Node*>& added) {
  const auto merged = std::make_shared<Region>(added.begin(), added.end());
  for (const Node* node : replaced) {
    const auto earlier = rewrites_.find(node);
    if (earlier != rewrites_.end() && !merged->contains(node))
      merged->insert(earlier->second->begin(), earlier->second->end());
    merged->insert(node);
  }
  for (const Node* node : *merged) rewrites_[node] = merged;
}

void GradientFlow::transfer(const Value& from, const Value& to,
                            const std::vector<Node*>& replaced) {
  if (!is_known(from)) forget(to);
  std::vector<Part>& old = parts_[&from];
  const auto inside = std::ranges::stable_partition(
      old, [&](const Part& part) { return std::ranges::count(replaced, part.use) == 0; });
  parts_[&to].assign(old.begin(), inside.begin());
  old.erase(old.begin(), inside.begin());
}

}  // namespace graphopt::rules
