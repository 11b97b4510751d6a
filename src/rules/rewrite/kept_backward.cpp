#include "rules/rewrite/kept_backward.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "rules/rewrite/editing.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

constexpr const char* kHowToDifferentiate =
    "give its op a 'backward', or the rule a 'backward' or an 'unpack' step";

bool keeps_backward_unasked(const Rewrite& rewrite) {
  const Rule& rule = *rewrite.site.rule;
  return rewrite.site.backward == BackwardPlan::Kept && !rule.in_backward && rule.unpacking.empty();
}

// A value that depends on this rewrite, that a later one depends on, and that backward reads.
const Value* find_saved_between(Graph& graph, const Rewrite& first,
                                const std::vector<Rewrite>& rewrites) {
  std::unordered_set<const Node*> feeds_another;
  for (const Rewrite& other : rewrites) {
    if (&other != &first) feeds_another.insert(other.added.begin(), other.added.end());
  }
  std::vector<Node*> ends;
  for (const Rewrite& other : rewrites) std::ranges::copy(other.added, std::back_inserter(ends));
  if (ends.empty()) return nullptr;
  const std::vector<Node*> later = dependents_up_to(graph, first.added, *latest(graph, ends));
  const Value* saved = nullptr;
  for (const Node* node : std::views::reverse(later)) {
    for (const Value* result : node->results()) {
      const auto feeds = [&](const Node* user) { return feeds_another.contains(user); };
      if (result == nullptr || std::ranges::none_of(result->users(), feeds)) continue;
      feeds_another.insert(node);
      const auto is_read = [](const Value* view) {
        return std::ranges::count(view->users(), Phase::Backward, &Node::phase) > 0;
      };
      const auto has_read_result = [&](const Node* view) {
        return std::ranges::any_of(view->results(), is_read);
      };
      if (is_read(result) || std::ranges::any_of(forward_views_of(*result), has_read_result))
        saved = result;
    }
  }
  return saved;
}

}  // namespace

void check_random_numbers(Graph& graph, const Rewrite& rewrite) {
  for (Node* node : rewrite.site.nodes) {
    if (node->is_erased() || !node->draws() || !node->op().is_torch_builtin()) continue;
    const Node* last = latest(graph, rewrite.added);
    const std::vector<Node*> dependents =
        last != nullptr ? dependents_up_to(graph, {node}, *last) : std::vector<Node*>();
    if (std::ranges::find_first_of(rewrite.added, dependents) == rewrite.added.end()) {
      fail(
          "the random numbers of {} are still needed, and are not those that the replacement uses\n"
          "  help: capture them, or give the rule a 'backward'",
          describe(*node));
    }
  }
}

void check_kept_backwards(Graph& graph, const std::vector<Rewrite>& rewrites) {
  for (const Rewrite& rewrite : rewrites) {
    if (!keeps_backward_unasked(rewrite)) continue;
    const Site& site = rewrite.site;
    for (size_t i = 0; i < site.outputs.size(); ++i) {
      const Value& from = *site.outputs[i];
      const TensorType& type = rewrite.replacements[i]->type();
      if (!site.rule->is_in_group && !std::ranges::equal(type.sizes, site.matched_types[i].sizes,
                                                         {}, &Sym::example, &Sym::example)) {
        fail("rule '{}' changed {} to {}, but its replacement has no derivative\n  help: {}",
             site.rule->name, from.name(), type, kHowToDifferentiate);
      }
      // An op that is put after a value, and undone by another rule, does not give that value.
      const bool appends =
          std::ranges::find_first_of(from.users(), rewrite.added) != from.users().end();
      const Value* saved = appends ? find_saved_between(graph, rewrite, rewrites) : nullptr;
      if (saved == nullptr) continue;
      fail(
          "rule '{}' puts an op without a derivative after {}, and backward needs {}, which lies "
          "between the rules of its group\n  help: {}",
          site.rule->name, from.name(), saved->name(), kHowToDifferentiate);
    }
  }
}

}  // namespace graphopt::rules
