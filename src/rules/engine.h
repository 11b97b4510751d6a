// Applies a rule set to a graph until nothing matches, and then the built-in rules.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "graphopt/compile.h"
#include "rules/builtin/fusions.h"
#include "rules/loop_watch.h"
#include "rules/match/node_index.h"
#include "rules/rewrite/rewrite_log.h"
#include "rules/rewrite/rewriter.h"
#include "rules/tally.h"
#include "targets/draw_keys.h"

namespace graphopt::rules {

class Engine {
 public:
  // It stops after `most_steps`. A step is a site, a whole group or a whole pass.
  Engine(Graph& graph, const std::optional<RuleSet>& rules,
         const std::vector<std::string>& explained,
         size_t most_steps = std::numeric_limits<size_t>::max());

  // These run in this order, each if at all.

  // The user's rules, but for those that match saved(), and then the user's passes.
  void rewrite();
  // Built-in rules whose sites are no steps, since the graph needs them.
  void recompose(std::string_view rules);
  void fuse(const FusionLimits& limits);
  // On the partitioned graph.
  void pack_saved();

  // Counts a step that is none of these. False if there may be no more.
  bool take_step(std::string description);

  // Explains every rule, and has each rewrite appended to `log`.
  void log_to(std::vector<LoggedRewrite>& log);

  [[nodiscard]] const Tally& tally() const { return *tally_; }
  [[nodiscard]] std::vector<RuleReport> reports() const { return tally_->rule_reports(); }
  [[nodiscard]] const targets::DrawSites& draw_sites() const { return draw_sites_; }

 private:
  using Consumer = std::function<void(Site)>;

  // For a branch or a loop's body of `owner`.
  Engine(Graph& subgraph, const Engine& outer, const Node& owner);

  [[nodiscard]] bool applies_in(const Rule& rule, Phase phase) const;
  void run_stage(bool needs_gradient_flow, const std::function<void()>& stage);
  void run_rules(const Book& book);
  void run_in_subgraphs();
  void run_rule(const Rule& rule);
  void run_group(const Entry& group);
  void run_pass(const Entry& entry);

  void find_sites(const Rule& rule, const Consumer& consume);
  void find_patterns(const Rule& rule, const Consumer& consume);
  void find_modules(const Rule& rule, const Consumer& consume);
  void find_saved(const Rule& rule, const Consumer& consume);
  std::string object_to(Site& site);

  void apply(std::vector<Site> sites);
  void record(const Rewrite& rewrite);
  [[nodiscard]] Value* current(Value* value) const;

  Graph& graph_;
  std::shared_ptr<const Book> book_;
  std::shared_ptr<Tally> tally_;
  size_t most_steps_;
  std::optional<Phase> outer_phase_;  // for a subgraph
  Rewriter rewriter_;
  targets::DrawSites draw_sites_;
  LoopWatch loop_watch_;
  NodeIndex index_;
  std::vector<LoggedRewrite>* log_ = nullptr;

  std::vector<Book> built_in_;
  const FusionLimits* limits_ = nullptr;  // while it fuses
  int64_t rewrite_count_ = 0;
  std::unordered_map<const Rule*, bool> calls_declared_op_;
  std::unordered_map<Value*, Value*> replaced_;
  // The values that a rule of this name was applied to, and that are still there.
  std::map<std::string, std::set<const Value*>> done_;
  // What passes, and rules that edit backward by themselves, have added or rewired.
  GradientFlow::Region edited_;
};

}  // namespace graphopt::rules
