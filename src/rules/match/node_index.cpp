#include "rules/match/node_index.h"

#include <algorithm>
#include <limits>

#include "rules/match/pattern_forms.h"
#include "rules/match/readings.h"

namespace graphopt::rules {

NodeIndex::Families NodeIndex::bit(std::string_view family) {
  const Families next = Families{1} << (bits_.size() % std::numeric_limits<Families>::digits);
  return bits_.emplace(family, next).first->second;
}

const NodeIndex::OpInfo& NodeIndex::info(const Op& op) {
  if (const auto found = ops_.find(&op); found != ops_.end()) return found->second;
  return ops_.emplace(&op, OpInfo{static_cast<uint32_t>(ops_.size()), bit(op.family())})
      .first->second;
}

NodeIndex::Ancestry NodeIndex::ancestry_of(const Node& node) {
  const size_t step = node.is_view() || node.op().traits.copy || writes_back_view(node) ? 0 : 1;
  Ancestry ancestry;
  ancestry.fill(info(node.op()).family);
  for (const Value* operand : node.operands()) {
    const auto found = positions_.find(operand->producer());
    if (found == positions_.end()) continue;
    for (size_t i = step; i < ancestry.size(); ++i)
      ancestry[i] |= ancestries_[found->second][i - step];
  }
  return ancestry;
}

void NodeIndex::add(Node* node) {
  ancestries_.push_back(ancestry_of(*node));
  op_numbers_.push_back(info(node->op()).number);
  positions_[node] = nodes_.size();
  nodes_.push_back(node);
}

void NodeIndex::refresh_users(const Value& value) {
  std::vector<Node*> pending = value.users();
  while (!pending.empty()) {
    const Node& node = *pending.back();
    pending.pop_back();
    const auto found = positions_.find(&node);
    if (found == positions_.end()) continue;
    const Ancestry ancestry = ancestry_of(node);
    if (ancestry == ancestries_[found->second]) continue;
    ancestries_[found->second] = ancestry;
    for (const Value* result : node.results()) {
      if (result != nullptr) std::ranges::copy(result->users(), std::back_inserter(pending));
    }
  }
}

// The families that a match must have within the steps that an ancestry covers.
NodeIndex::Families NodeIndex::required(const Expr& pattern, size_t steps) {
  if (steps >= Ancestry().size() || !pattern.is_tensor || pattern.kind == Expr::Kind::Either)
    return 0;
  Families families = 0;
  if (pattern.kind == Expr::Kind::Call) {
    // A graph may spell these three with other ops, and a division with two.
    const bool has_one_spelling =
        !pattern.calls("aten.detach") && !pattern.calls("aten.sub") && !pattern.calls("aten.div");
    if (form_of(pattern) == Form::Op && has_one_spelling) families = bit(pattern.name);
    steps += pattern.calls("aten.div") ? 2 : 1;
  }
  for (const ExprRef& operand : pattern.operands) families |= required(*operand, steps);
  return families;
}

void NodeIndex::search(const Rule& rule, bool is_thorough,
                       const std::function<void(Node&)>& visit) {
  const RootOps roots = root_ops(*rule.patterns[0], rule);
  std::vector<bool> is_root(ops_.size());
  for (const auto& [op, about] : ops_) is_root[about.number] = roots.contains(*op);
  // Ancestries are not kept up to date with every edit of backward, so they cannot filter there.
  const Families needed = is_thorough || rule.in_backward ? 0 : required(*rule.patterns[0], 0);
  for (size_t i = nodes_.size(); i-- > 0;) {
    if (is_root[op_numbers_[i]] && (needed & ~ancestries_[i].back()) == 0) visit(*nodes_[i]);
  }
}

}  // namespace graphopt::rules
