#include "targets/descent.h"

#include <algorithm>
#include <map>
#include <set>

#include "support/format.h"

namespace graphopt::targets {
namespace {

// The nodes of one op of the model that have no way down.
struct Finding {
  const Node* first = nullptr;
  std::set<const Node*> nodes;
  std::map<std::string, const Node*> missing;  // the first piece of each op
  bool has_pieces = true;  // whether it decomposes into ops that a target could list instead
};

bool is_internal(const Node* node) { return node->op().is_internal(); }

}  // namespace

void Descent::add_piece(const Node& piece, const Node& parent, const void* way) {
  steps_[&piece] = {&parent, way};
}

bool Descent::has_taken(const Node& node, const void* way) const {
  for (auto step = steps_.find(&node); step != steps_.end();
       step = steps_.find(step->second.parent)) {
    if (step->second.way == way) return true;
  }
  return false;
}

void Descent::note_refusal(const Node& node, const std::string& reason) {
  std::string& reasons = refusals_[&node];
  reasons += (reasons.empty() ? "" : "; ") + reason;
}

std::vector<const Node*> Descent::lineage(const Node& node) const {
  std::vector<const Node*> nodes = {&node};
  while (steps_.contains(nodes.back())) nodes.push_back(steps_.at(nodes.back()).parent);
  return nodes;
}

void Descent::refuse_dead_ends(const std::string& target) const {
  std::map<std::string, Finding> findings;
  for (const Node* dead_end : dead_ends_) {
    if (dead_end->is_erased()) continue;
    const std::vector<const Node*> nodes = lineage(*dead_end);
    const Node* root = nodes.back();
    Finding& finding = findings[root->op().name()];
    if (finding.first == nullptr) finding.first = root;
    finding.nodes.insert(root);
    // A target lists ATen's ops, and not those that graphopt turns them into.
    const auto piece = std::ranges::find_if_not(nodes, is_internal);
    if (piece == nodes.end() || &(*piece)->op() == &root->op()) {
      finding.has_pieces = false;
    } else {
      finding.missing.emplace(short_op_name((*piece)->op()), *piece);
    }
  }
  if (findings.empty()) return;

  const auto reason = [&](const Node* node) {
    return refusals_.contains(node) ? refusals_.at(node) : "it is not listed";
  };
  std::string list;
  for (const auto& [name, finding] : findings) {
    list += fmt::format("\n  {} x{}, first at {}: {}", short_op_name(finding.first->op()),
                        finding.nodes.size(), describe(*finding.first), reason(finding.first));
    if (!finding.has_pieces) continue;
    for (const auto& [op, piece] : finding.missing)
      list += fmt::format("\n    its pieces need {}: {}", op, reason(piece));
  }
  fail<UnsupportedError>(
      "target '{}' has no way down for these ops:{}\n"
      "  help: list each op or its pieces as native, or replace it by a rule",
      target, list);
}

}  // namespace graphopt::targets
