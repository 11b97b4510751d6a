#include "rules/rewrite/rederivation.h"

#include <algorithm>
#include <ranges>

#include "autodiff/backward.h"
#include "autodiff/derivative.h"
#include "rules/match/readings.h"
#include "rules/rewrite/site_gradients.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// Retyping puts a copy before a view that new strides make illegal. Its gradient is its operand's.
const Value& without_copies(const Value& operand, const GradientFlow& flow) {
  const Value* value = &operand;
  while (value->producer() != nullptr && !flow.is_known(*value) &&
         value->producer()->op().name() == "graphopt.copy.default")
    value = source_of(*value->producer());
  return *value;
}

bool fits(const Node& tap, const Value& value) {
  const TensorType& gradient = tap.result()->type();
  return gradient.dtype == value.type().dtype && gradient.sizes == value.type().sizes;
}

bool is_outdated(const Node& node, const GradientFlow& flow) {
  const auto has_other_total = [&](const Value* result) {
    return result != nullptr && flow.total(*result) != nullptr &&
           !fits(*flow.total(*result), *result);
  };
  const auto has_other_part = [&](const Value* operand) {
    return std::ranges::any_of(flow.parts(without_copies(*operand, flow)), [&](const auto& part) {
      return part.use == &node && !fits(*part.tap, *operand);
    });
  };
  return std::ranges::any_of(node.results(), has_other_total) ||
         std::ranges::any_of(node.operands(), has_other_part);
}

class Deriver {
 public:
  Deriver(GradientFlow& flow, std::vector<Node*> nodes)
      : flow_(flow), nodes_(std::move(nodes)), is_stale_(nodes_.begin(), nodes_.end()) {}

  void run(const std::vector<Node*>& outdated) {
    std::ranges::for_each(nodes_, [&](const Node* node) { track(*node); });
    for (const Node* node : outdated) {
      captured_[node] = flow_.derivative(*node);
      flow_.drop_derivative(*node);
    }
    flow_.prune([&](const Value& value) { return awaited_.contains(&value); });
    for (Node* node : std::views::reverse(nodes_))
      in_context([&] { return "cannot differentiate " + describe(*node); }, [&] { derive(*node); });
  }

 private:
  [[nodiscard]] bool is_tracked(const Value& operand) const {
    const Value& value = without_copies(operand, flow_);
    return is_stale_.contains(value.producer()) ? tracked_.contains(&value)
                                                : flow_.total(value) != nullptr;
  }

  void track(const Node& node) {
    std::vector<bool>& is_wanted = is_wanted_[&node];
    for (const Value* operand : node.operands()) {
      is_wanted.push_back(autodiff::passes_gradient(node) && is_tracked(*operand));
      if (is_wanted.back()) awaited_.insert(&without_copies(*operand, flow_));
    }
    if (std::ranges::none_of(is_wanted, std::identity())) return;
    for (const Value* result : node.results()) {
      if (result != nullptr && autodiff::is_differentiable(result->type().dtype))
        tracked_.insert(result);
    }
  }

  void derive(Node& node) {
    flow_.renumber(node);
    Derivation derivation{node, {}, is_wanted_.at(&node)};
    for (const Value* result : node.results()) {
      derivation.tangents.push_back(
          tracked_.contains(result) ? flow_.gather(*result, result->type()) : nullptr);
    }
    if (std::ranges::none_of(derivation.tangents, std::identity())) return;
    Builder builder = flow_.builder_after(derivation.tangents, autodiff::derivative_origin(node));
    const std::vector<Value*> gradients = autodiff::derive(builder, derivation);
    check_nothing_is_lost(node, builder.added());
    flow_.set_derivative(node, builder.added());
    for (size_t i = 0; const Value* operand : node.operands()) {
      if (Value* gradient = gradients[i++])
        flow_.add_part(without_copies(*operand, flow_), node, gradient);
    }
  }

  void check_nothing_is_lost(const Node& node, const std::vector<Node*>& derived) const {
    const auto captured = captured_.find(&node);
    if (captured == captured_.end()) return;
    if (const Node* foreign = find_foreign_step(captured->second, derived)) {
      fail<UnsupportedError>(
          "its operands have new types, and its backward is not autograd's own, as {} shows\n"
          "  help: restore the types before that node",
          describe(*foreign));
    }
  }

  GradientFlow& flow_;
  std::vector<Node*> nodes_;  // in order
  GradientFlow::Region is_stale_;
  std::unordered_set<const Value*> tracked_;  // the stale nodes' results that need a gradient
  std::unordered_set<const Value*> awaited_;  // their operands that will get a part
  std::unordered_map<const Node*, std::vector<bool>> is_wanted_;
  std::unordered_map<const Node*, std::vector<Node*>> captured_;
};

}  // namespace

std::vector<Node*> find_outdated(const std::vector<Node*>& retyped, const GradientFlow& flow) {
  GradientFlow::Region seen;
  std::vector<Node*> outdated;
  std::ranges::copy_if(retyped, std::back_inserter(outdated), [&](const Node* node) {
    const auto is_known = [&](const Value* x) { return flow.is_known(without_copies(*x, flow)); };
    return seen.insert(node).second && !node->is_erased() && node->phase == Phase::Forward &&
           !flow.is_in_block(*node) && is_outdated(*node, flow) &&
           flow.can_drop_derivative(*node) && std::ranges::all_of(node->operands(), is_known);
  });
  return outdated;
}

void derive_again(Graph& graph, GradientFlow& flow, const std::vector<Node*>& added,
                  const std::vector<Node*>& outdated) {
  std::vector<Node*> nodes = outdated;
  std::ranges::copy_if(added, std::back_inserter(nodes), [](const Node* node) {
    return !node->is_erased() && node->phase == Phase::Forward;
  });
  sort_by_position(graph, nodes);
  Deriver(flow, std::move(nodes)).run(outdated);
}

}  // namespace graphopt::rules
