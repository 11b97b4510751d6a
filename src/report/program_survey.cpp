#include "report/program_survey.h"

#include <algorithm>

namespace graphopt {
namespace {

template <class Entry>
Entry& entry_named(std::vector<Entry>& entries, const std::string& name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found != entries.end() ? *found : entries.emplace_back(Entry{.name = name});
}

}  // namespace

void survey_program(const std::vector<Launch>& launches, const MemoryPlan& memory,
                    const Source& source, Report& report) {
  for (const Launch& launch : launches) {
    if (const auto* call = std::get_if<RoutineCall>(&launch.work)) {
      if (!call->is<Routines::TorchCall, Routines::NativeCall, BindSize>())
        ++report.routines[std::string(call->name())];
    } else {
      ++(launch.phase == Phase::Forward ? report.forward_kernels : report.backward_kernels);
    }
  }
  report.distinct_kernels = std::ssize(source.kernels);
  report.arena_bytes = memory.example_peak();
}

void add_calls(Report& outer, const Report& inner) {
  for (const auto calls : {&Report::fallbacks, &Report::native_ops, &Report::custom_ops,
                           &Report::native_kernels, &Report::formulas, &Report::routines}) {
    for (const auto& [name, count] : inner.*calls) (outer.*calls)[name] += count;
  }
}

void add_entry_point(Report& all, const Report& other) {
  add_calls(all, other);
  for (const auto count : {&Report::forward_nodes, &Report::backward_nodes, &Report::saved_tensors,
                           &Report::saved_bytes, &Report::forward_kernels,
                           &Report::backward_kernels, &Report::distinct_kernels}) {
    all.*count += other.*count;
  }
  for (const auto list : {&Report::recorded_types, &Report::fallback_nodes, &Report::rewrites,
                          &Report::size_conditions}) {
    std::ranges::copy(other.*list, std::back_inserter(all.*list));
  }
  all.custom_schemas.insert(other.custom_schemas.begin(), other.custom_schemas.end());
  all.arena_bytes = std::max(all.arena_bytes, other.arena_bytes);
  all.verified_error = std::max(all.verified_error, other.verified_error);
  std::ranges::copy(other.stage_seconds, std::back_inserter(all.stage_seconds));
  for (const RuleReport& rule : other.rules) {
    RuleReport& sum = entry_named(all.rules, rule.name);
    for (const auto count :
         {&RuleReport::hits, &RuleReport::replaced_backwards, &RuleReport::recomputed_nodes,
          &RuleReport::derived_backwards, &RuleReport::kept_backwards}) {
      sum.*count += rule.*count;
    }
    std::ranges::copy(rule.misses, std::back_inserter(sum.misses));
  }
  for (const FusionReport& fusion : other.fusions) {
    FusionReport& sum = entry_named(all.fusions, fusion.name);
    sum.hits += fusion.hits;
    std::ranges::copy(fusion.refusals, std::back_inserter(sum.refusals));
  }
}

}  // namespace graphopt
