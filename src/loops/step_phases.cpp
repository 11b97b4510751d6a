#include "loops/step_phases.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_set>

namespace graphopt {
namespace {

bool gives_output(const Graph& graph, const Node& node) {
  return std::ranges::any_of(node.results(), [&](const Value* result) {
    return result != nullptr && std::ranges::any_of(result->exits(), [&](int exit) {
             return graph.exits()[exit].kind == Exit::Kind::Output;
           });
  });
}

// The indices that forward has checked. A derivative scatters by the indices that forward gathered
// by, or by those that forward has computed, as a sort does. So only an index from an input that
// forward has not checked against the same size can be out of range in backward.
class CheckedIndices {
 public:
  explicit CheckedIndices(const LoopProgram& program) : buffers_(program.buffers) {
    for (const Step& step : program.steps) {
      if (step.phase != Phase::Forward || !can_fail(step)) continue;
      if (const auto* computation = std::get_if<Computation>(&step.work)) {
        computation->for_each_node([&](const ExprNode& node) {
          if (node.kind == ExprNode::Kind::Bind) checks_.merge(checks_of_inputs(node));
        });
      } else {
        for (const int buffer : accesses(step).reads) checked_by_routines_.insert(buffer);
      }
    }
  }

  [[nodiscard]] bool can_fail_anew(const Step& step) const {
    if (!can_fail(step)) return false;
    const auto* computation = std::get_if<Computation>(&step.work);
    if (computation == nullptr) return true;
    bool can = false;
    computation->for_each_node([&](const ExprNode& node) {
      can = can || (node.kind == ExprNode::Kind::Bind ? is_new(node) : is_check(node));
    });
    return can;
  }

 private:
  // An input's buffer, and the size of the dim that it indexes.
  using Checks = std::set<std::pair<int, Sym>>;

  [[nodiscard]] Checks checks_of_inputs(const ExprNode& bind) const {
    Checks checks;
    for_each_node(bind.operands[0], [&](const ExprNode& node) {
      if (node.kind == ExprNode::Kind::Load && is_integer(node.dtype) &&
          buffers_[node.id].kind == Buffer::Kind::Input)
        checks.emplace(node.id, bind.operands[1]->index);
    });
    return checks;
  }

  [[nodiscard]] bool is_new(const ExprNode& bind) const {
    return std::ranges::any_of(checks_of_inputs(bind), [&](const auto& check) {
      return !checks_.contains(check) && !checked_by_routines_.contains(check.first);
    });
  }

  const std::vector<Buffer>& buffers_;
  Checks checks_;
  std::set<int> checked_by_routines_;
};

}  // namespace

std::unique_ptr<Graph> split_after_outputs(const Graph& step) {
  std::unique_ptr<Graph> pair = step.clone();
  pair->has_backward = true;
  for (Node* node : std::views::reverse(pair->nodes())) {
    if (gives_output(*pair, *node)) break;
    node->phase = Phase::Backward;
  }
  // Forward writes to an input only if backward neither reads it nor writes to it.
  std::unordered_set<const Value*> in_backward;
  for (Value* saved : pair->saved()) in_backward.insert(saved->base());
  const auto target = [&](const Exit& mutation) { return pair->inputs()[mutation.input].value; };
  for (const Exit& mutation : pair->exits(Exit::Kind::Mutation)) {
    if (mutation.value->phase() == Phase::Backward) in_backward.insert(target(mutation));
  }
  std::vector<Exit> exits = pair->exits();
  for (Exit& exit : exits) {
    if (exit.kind == Exit::Kind::Mutation && in_backward.contains(target(exit)))
      exit.phase = Phase::Backward;
  }
  pair->replace_exits(exits);
  return pair;
}

const Node* last_risk_in_backward(const LoopProgram& program) {
  const CheckedIndices checked(program);
  for (const Step& step : std::views::reverse(program.steps)) {
    if (step.phase == Phase::Backward && checked.can_fail_anew(step)) return step.node;
  }
  return nullptr;
}

}  // namespace graphopt
