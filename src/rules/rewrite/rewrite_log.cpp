#include "rules/rewrite/rewrite_log.h"

#include <unordered_map>

#include "ir/node_text.h"
#include "rules/rewrite/packing.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// Each entry costs a walk over the graph.
constexpr size_t kMostEntries = 1000;

class Lines {
 public:
  void add(const Node& node, Phase phase) {
    // The engine adds these to track gradients and packed values. They are not part of the rewrite.
    if (node.op().name() == "aten.alias.default" || is_pin(node)) return;
    std::vector<std::string> results;
    for (const Value* result : node.results()) {
      if (result == nullptr) continue;
      const TensorType& type = result->type();
      results.push_back(
          fmt::format("%{}: {}[{}]", result->name(), type.dtype, fmt::join(type.sizes, ", ")));
    }
    by_phase_[static_cast<size_t>(phase)].push_back(
        fmt::format("  {} = {}", fmt::join(results, ", "), call_text(node)));
  }

  [[nodiscard]] std::vector<std::string> all() const {
    std::vector<std::string> lines;
    for (const Phase phase : {Phase::Forward, Phase::Backward}) {
      const std::vector<std::string>& own = by_phase_[static_cast<size_t>(phase)];
      if (!own.empty()) lines.push_back(to_string(phase) + ":");
      lines.insert(lines.end(), own.begin(), own.end());
    }
    return lines;
  }

 private:
  std::array<std::vector<std::string>, 2> by_phase_;
};

}  // namespace

void log_rewrite(std::vector<LoggedRewrite>* log, const Graph& graph, const std::string& rule,
                 const Node* place, const std::function<void()>& rewrite) {
  if (log == nullptr || log->size() >= kMostEntries) return rewrite();
  const std::string where = place != nullptr ? describe(*place) : "";
  const std::vector<Node*> nodes = graph.nodes();
  std::unordered_map<const Node*, Phase> phases;
  for (const Node* node : nodes) phases.emplace(node, node->phase);
  rewrite();
  Lines before;
  Lines after;
  for (const Node* node : nodes) {
    if (node->is_erased() || node->phase != phases.at(node)) before.add(*node, phases.at(node));
  }
  for (const Node* node : graph.nodes()) {
    if (!phases.contains(node) || node->phase != phases.at(node)) after.add(*node, node->phase);
  }
  log->push_back({rule, where, before.all(), after.all()});
}

}  // namespace graphopt::rules
