#include "rules/loop_watch.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "support/format.h"

namespace graphopt::rules {
namespace {

// Rules loop if they rewrite their own results this many times over, or if by doing so they make
// the graph this many times larger.
constexpr int kLongestLineage = 200;
constexpr size_t kMostGrowth = 20;
constexpr size_t kSmallGraph = 1000;

}  // namespace

LoopWatch::LoopWatch(const Graph& graph)
    : graph_(graph), most_nodes_(kMostGrowth * std::max(graph.node_count(), kSmallGraph)) {}

void LoopWatch::follow(const Rewrite& rewrite) {
  const Site& site = rewrite.site;
  std::shared_ptr<const Lineage> longest;
  for (const Node* node : site.nodes) {
    const auto found = lineages_.find(node);
    if (found != lineages_.end() && (!longest || found->second->length > longest->length))
      longest = found->second;
  }
  const auto lineage =
      std::make_shared<const Lineage>(longest ? longest->length + 1 : 1, site.rule, longest);
  for (const Node* node : rewrite.added) lineages_[node] = lineage;
  if (!longest || (lineage->length < kLongestLineage && graph_.node_count() < most_nodes_)) return;

  std::map<std::string, int> counts;
  for (const Lineage* step = lineage.get(); step != nullptr; step = step->before.get()) {
    ++counts[fmt::format("'{}' ({})", step->rule->name, step->rule->location)];
  }
  std::erase_if(counts, [](const auto& entry) { return entry.second < 2; });
  if (counts.empty()) return;
  fail(
      "rewriting does not end: {} keep{} matching what {} made, as at {}\n"
      "  help: add a 'where' that the result fails; or, to put an op after a value, name it in "
      "'match' and use the name",
      fmt::join(std::views::keys(counts), " and "), counts.size() == 1 ? "s" : "",
      counts.size() == 1 ? "it" : "they", describe(*site.outputs[0]->producer()));
}

}  // namespace graphopt::rules
