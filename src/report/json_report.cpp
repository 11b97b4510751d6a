#include "format/json_args.h"
#include "graphopt/compile.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

std::string counts(const std::map<std::string, int64_t>& by_name) {
  std::vector<std::string> entries;
  entries.reserve(by_name.size());
  for (const auto& [name, count] : by_name) entries.push_back(fmt::format("{} x{}", name, count));
  return entries.empty() ? "none" : fmt::format("{}", fmt::join(entries, ", "));
}

std::string size(int64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  return amount < 1e6 ? fmt::format("{:.1f} kB", amount / 1e3)
                      : fmt::format("{:.1f} MB", amount / 1e6);
}

std::string outcome(const RuleReport& rule) {
  std::string text = fmt::format("{} x{}", rule.name, rule.hits);
  if (rule.replaced_backwards > 0)
    text += fmt::format(", its own backward x{}", rule.replaced_backwards);
  if (rule.derived_backwards > 0)
    text += fmt::format(", backward derived x{}", rule.derived_backwards);
  if (rule.kept_backwards > 0)
    text += fmt::format(", the model's backward x{}", rule.kept_backwards);
  if (rule.recomputed_nodes > 0)
    text += fmt::format(", {} nodes recomputed in backward", rule.recomputed_nodes);
  return text;
}

}  // namespace

std::string to_json(const Report& report) {
  Json stages = Json::object();
  for (const auto& [stage, seconds] : report.stage_seconds)
    stages[stage] = stages.value(stage, 0.0) + seconds;
  Json rules = Json::object();
  for (const RuleReport& rule : report.rules) {
    rules[rule.name] = {{"hits", rule.hits},
                        {"replaced_backwards", rule.replaced_backwards},
                        {"derived_backwards", rule.derived_backwards},
                        {"kept_backwards", rule.kept_backwards},
                        {"recomputed_nodes", rule.recomputed_nodes},
                        {"misses", rule.misses}};
  }
  Json fusions = Json::object();
  for (const auto& [name, hits, refusals] : report.fusions)
    fusions[name] = {{"hits", hits}, {"refusals", refusals}};
  const Json json = {
      {"compiler", version()},
      {"forward_nodes", report.forward_nodes},
      {"backward_nodes", report.backward_nodes},
      {"recorded_types", report.recorded_types},
      {"rules", rules},
      {"fusions", fusions},
      {"rewrites", report.rewrites},
      {"size_conditions", report.size_conditions},
      {"read_attributes", report.read_attributes},
      {"verified_error", report.verified_error ? Json(*report.verified_error) : Json()},
      {"saved_tensors", report.saved_tensors},
      {"saved_bytes", report.saved_bytes},
      {"fallbacks", report.fallbacks},
      {"fallback_nodes", report.fallback_nodes},
      {"native_ops", report.native_ops},
      {"custom_ops", report.custom_ops},
      {"native_kernels", report.native_kernels},
      {"formulas", report.formulas},
      {"folded_weights", report.folded_weights},
      {"custom_schemas", report.custom_schemas},
      {"routines", report.routines},
      {"forward_kernels", report.forward_kernels},
      {"backward_kernels", report.backward_kernels},
      {"distinct_kernels", report.distinct_kernels},
      {"weight_bytes", report.weight_bytes},
      {"arena_bytes", report.arena_bytes},
      {"stage_seconds", stages}};
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string to_json(const Target& target) {
  const Json json = {{"name", target.name},
                     {"native", targets::wanted_ops(target)},
                     {"forbidden", target.forbidden}};
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string summarize(const Report& report) {
  std::string text;
  const auto row = [&](std::string_view name, const std::string& value) {
    text += fmt::format("  {:<11}{}\n", name, value);
  };
  row("nodes", fmt::format("{} forward, {} backward", report.forward_nodes, report.backward_nodes));
  for (const RuleReport& rule : report.rules) {
    row("rule", outcome(rule));
    for (const std::string& miss : rule.misses) row("  missed", miss);
  }
  for (const auto& [name, hits, refusals] : report.fusions) {
    row("fusion",
        fmt::format("{} x{}{}", name, hits,
                    refusals.empty() ? "" : fmt::format(", refused x{}", refusals.size())));
    if (!refusals.empty()) row("  refused", refusals[0]);
  }
  if (report.weight_bytes > 0) row("weights", size(report.weight_bytes));
  if (report.folded_weights > 0) row("folded", fmt::format("{} weights", report.folded_weights));
  if (report.backward_nodes > 0)
    row("saved", fmt::format("{} tensors, {}", report.saved_tensors, size(report.saved_bytes)));
  if (report.distinct_kernels > 0 || !report.routines.empty()) {
    row("kernels", fmt::format("{} forward, {} backward, {} distinct", report.forward_kernels,
                               report.backward_kernels, report.distinct_kernels));
    row("routines", counts(report.routines));
    row("arena", size(report.arena_bytes));
  }
  if (!report.native_ops.empty()) row("native", counts(report.native_ops));
  if (!report.native_kernels.empty()) row("C kernels", counts(report.native_kernels));
  if (!report.formulas.empty()) row("formulas", counts(report.formulas));
  if (!report.custom_ops.empty()) row("custom ops", counts(report.custom_ops));
  row("libtorch", counts(report.fallbacks));
  if (report.verified_error)
    row("verified", fmt::format("the largest relative error is {:.1e}", *report.verified_error));
  return text;
}

}  // namespace graphopt
