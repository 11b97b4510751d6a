#include "report/budgets.h"

#include <algorithm>
#include <ranges>

#include "support/format.h"

namespace graphopt {
namespace {

std::map<std::string, double> figures_of(const Report& report) {
  std::map<std::string, double> figures = {
      {"kernels", report.forward_kernels + report.backward_kernels},
      {"fallbacks", 0},
      {"saved_bytes", report.saved_bytes},
      {"arena_bytes", report.arena_bytes},
      {"seconds", 0}};
  for (const auto& [op, calls] : report.fallbacks)
    figures["fallbacks"] += static_cast<double>(calls);
  for (const std::string& stage : stage_names()) figures["seconds." + stage] = 0;
  for (const auto& [stage, seconds] : report.stage_seconds) {
    figures["seconds"] += seconds;
    figures["seconds." + stage] += seconds;
  }
  return figures;
}

}  // namespace

void check_budget_names(const CompileOptions& options) {
  const std::map<std::string, double> known = figures_of({});
  for (const auto& [name, most] : options.budgets) {
    if (!known.contains(name)) {
      fail(
          "there is no budget for '{}'\n  help: there are kernels, fallbacks, saved_bytes, "
          "arena_bytes, seconds, and seconds.STAGE for each of {}",
          name, fmt::join(stage_names(), ", "));
    }
    const bool has_kernels = options.emit == Emit::Library || options.emit == Emit::Source;
    if (!has_kernels && (name == "kernels" || name == "arena_bytes"))
      fail("a budget for {} needs --emit so or --emit source", name);
  }
}

void check_budgets(const CompileOptions& options, const Report& report) {
  const std::map<std::string, double> figures = figures_of(report);
  std::vector<std::string> excesses;
  for (const auto& [name, most] : options.budgets) {
    if (figures.at(name) > most)
      excesses.push_back(
          fmt::format("{} is {:.12g}, over its budget of {:.12g}", name, figures.at(name), most));
  }
  if (!excesses.empty()) fail<CheckError>("{}", fmt::join(excesses, "\n  and "));
}

}  // namespace graphopt
