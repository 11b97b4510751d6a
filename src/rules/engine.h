// Applies a rule set to a graph until nothing matches.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "graphopt/compile.h"
#include "rules/builtin/fusions.h"
#include "rules/match/node_index.h"
#include "rules/rewrite/rewrite_log.h"
#include "rules/rewrite/rewriter.h"
#include "targets/draw_keys.h"

namespace graphopt::rules {

class Engine {
 public:
  // It stops after `most_steps`. A step is a site, a whole group or a whole pass.
  Engine(Graph& graph, const std::optional<RuleSet>& rules,
         const std::vector<std::string>& explained,
         size_t most_steps = std::numeric_limits<size_t>::max());

  // All but the rules that match saved(), on the graph as it was captured. Then the rules
  // of fusions.h follow, unless those before them may have changed backward by themselves.
  void rewrite(Fusions fusions = Fusions::None);
  // Those, on the partitioned graph.
  void pack_saved();

  // Explains every rule, and has each rewrite appended to `log`.
  void log_to(std::vector<LoggedRewrite>& log);

  [[nodiscard]] std::vector<RuleReport> reports() const;
  // "rule 'fuse' at forward node...", for each step so far.
  [[nodiscard]] const std::vector<std::string>& steps() const { return steps_; }
  [[nodiscard]] const targets::DrawSites& draw_sites() const { return draw_sites_; }

 private:
  struct Progress {
    RuleReport report;
    bool is_explained = false;
    bool needs_rehearsal = false;
    // By place, so that a later attempt there replaces an earlier one.
    std::map<int, Miss> misses;
    // The values that it was applied to and that are still there.
    std::set<const Value*> done;
  };

  // Which rules, one after another, led to a node.
  struct Lineage {
    int length = 0;
    const Rule* rule = nullptr;
    std::shared_ptr<const Lineage> before;
  };

  using Consumer = std::function<void(Site)>;

  [[nodiscard]] bool may_step() const { return steps_.size() < most_steps_; }
  [[nodiscard]] bool has_edited_backward() const;
  void run_rule(const Rule& rule);
  void run_group(const Entry& group);
  void run_pass(const Entry& entry);

  void find_sites(const Rule& rule, const Consumer& consume);
  void find_patterns(const Rule& rule, const Consumer& consume);
  void find_modules(const Rule& rule, const Consumer& consume);
  void find_saved(const Rule& rule, const Consumer& consume);
  std::string object_to_operands(const Site& site);
  void note_miss(const Rule& rule, int place, const std::string& where, const Miss& miss);
  Rewrite apply(const Site& site);
  void watch_for_loop(const Site& site, const Rewrite& rewrite);

  Graph& graph_;
  Book book_;
  Book fusions_;
  size_t most_steps_;
  Rewriter rewriter_;
  targets::DrawSites draw_sites_;
  std::map<std::string, Progress> progress_;
  std::vector<std::string> steps_;

  std::vector<LoggedRewrite>* log_ = nullptr;

  NodeIndex index_;
  std::unordered_map<const Node*, std::shared_ptr<const Lineage>> lineages_;
  size_t most_nodes_ = 0;
  bool is_fusing_ = false;
};

}  // namespace graphopt::rules
