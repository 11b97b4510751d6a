#include "rules/tally.h"

#include <algorithm>
#include <ranges>

#include "rules/builtin/fusions.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

constexpr size_t kMissesShown = 5;

std::string describe_absence(const Rule& rule) {
  if (rule.target == Rule::Target::Module)
    return "no module that made a node has that class or path";
  if (rule.target == Rule::Target::Saved) return "forward saves nothing but inputs and outputs";
  const Expr* last = rule.patterns[0].get();
  while (last->kind != Expr::Kind::Call && last->written_in.empty() && !last->operands.empty())
    last = last->operands[0].get();
  return fmt::format("no node has the op that the pattern ends with, {}",
                     last->written_in.empty() ? last->name : last->written_in);
}

}  // namespace

void Tally::Misses::add(const void* place, Miss miss) {
  if (positions.emplace(place, entries.size()).second) entries.emplace_back(std::move(miss));
}

void Tally::Misses::remove(const void* place) {
  if (auto found = positions.extract(place)) entries[found.mapped()].reset();
}

std::vector<std::string> Tally::Misses::closest(size_t count) const {
  std::vector<Miss> all;
  // Patterns are searched from the last node to the first, and people read the other way.
  for (const std::optional<Miss>& miss : std::views::reverse(entries)) {
    if (miss) all.push_back(*miss);
  }
  std::ranges::stable_sort(all, std::greater(), &Miss::progress);
  std::vector<std::string> reasons;
  for (const Miss& miss : all | std::views::take(count)) reasons.push_back(miss.reason);
  return reasons;
}

Tally::Tally(const Book& book, const std::vector<std::string>& explained) {
  const auto add = [&](const std::string& name, const std::string& location, std::string absence) {
    order_.push_back(name);
    rules_[name] = {{.name = name, .location = location}, false, std::move(absence)};
  };
  for (const Entry& entry : book.entries) {
    if (entry.pass) add(entry.name, "", "a pass does not say why it leaves a node");
    for (const Rule& rule : entry.rules) {
      if (!rule.is_another_form) add(rule.name, rule.location, describe_absence(rule));
    }
  }
  for (const std::string& name : explained) {
    if (!rules_.contains(name)) {
      fail("there is no rule named '{}' among [{}]", name,
           fmt::join(std::views::keys(rules_), ", "));
    }
    rules_[name].is_explained = true;
  }
}

void Tally::explain_all() {
  for (auto& [name, progress] : rules_) progress.is_explained = true;
}

bool Tally::is_explained(const Rule& rule) const {
  return !rule.is_built_in && rules_.at(rule.name).is_explained;
}

void Tally::note_miss(const Rule& rule, const void* place, const std::string& where,
                      const Miss& miss) {
  if (miss.while_true && !rule.is_built_in) note_size_condition(*miss.while_true);
  if (is_explained(rule))
    rules_[rule.name].misses.add(place, {miss.progress, where + ": " + miss.reason});
}

void Tally::note_refusal(const Site& fusion, const std::string& reason) {
  const Value* root = fusion.outputs.back();
  fusions_[fusion.rule->name].misses.add(root, {0, describe(*root->producer()) + ": " + reason});
}

void Tally::note_hit(const Rewrite& rewrite) {
  const Site& site = rewrite.site;
  if (site.rule->is_built_in && !is_fusion(site.rule->name)) return;
  Progress& progress = (site.rule->is_built_in ? fusions_ : rules_)[site.rule->name];
  progress.misses.remove(site.rule->is_built_in ? site.outputs.back() : site.outputs[0]);
  RuleReport& report = progress.report;
  ++report.hits;
  report.replaced_backwards += site.backward == BackwardPlan::Own ? 1 : 0;
  report.derived_backwards += site.backward == BackwardPlan::Derived ? 1 : 0;
  report.kept_backwards += site.backward == BackwardPlan::Kept ? 1 : 0;
  const std::vector<Node*>& marked = rewrite.replacements.empty() ? site.nodes : rewrite.added;
  report.recomputed_nodes +=
      std::ranges::count_if(site.rule->recomputes ? marked : rewrite.sunk,
                            [](const Node* node) { return node->is_pure() && !node->is_view(); });
}

void Tally::note_size_condition(const Condition& condition) {
  std::string text = to_string(condition);
  if (std::ranges::count(size_conditions_, text) == 0) size_conditions_.push_back(std::move(text));
}

std::vector<RuleReport> Tally::rule_reports() const {
  std::vector<RuleReport> reports;
  for (const std::string& name : order_) {
    const Progress& progress = rules_.at(name);
    RuleReport& report = reports.emplace_back(progress.report);
    report.misses = progress.misses.closest(kMissesShown);
    if (progress.is_explained && report.misses.empty() && report.hits == 0)
      report.misses.push_back(progress.if_nothing_is_close);
  }
  return reports;
}

void Tally::add_to(Report& report) const {
  for (const auto& [name, progress] : fusions_) {
    report.fusions.push_back(
        {name, progress.report.hits, progress.misses.closest(progress.misses.entries.size())});
  }
  report.rewrites = steps;
  report.size_conditions = size_conditions_;
  report.read_attributes = {read_attributes.begin(), read_attributes.end()};
}

}  // namespace graphopt::rules
