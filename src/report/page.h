// The report as one HTML page.
#pragma once

#include <string>
#include <vector>

#include "codegen/memory_plan.h"
#include "graphopt/compile.h"
#include "rules/rewrite/rewrite_log.h"

namespace graphopt::report {

// A kernel's launch or a routine's call.
struct StepView {
  std::string name;
  Phase phase = Phase::Forward;
  std::vector<const Node*> nodes;
  int source = -1;  // among Details::sources
  int64_t live_bytes = 0;
  int64_t moved_bytes = 0;
  int64_t flops = 0;
};

// What the page shows, apart from the graph and the Report.
struct Details {
  std::vector<rules::LoggedRewrite> rewrites;
  std::vector<RuleReport> rules;  // each with its misses
  std::vector<StepView> steps;
  std::vector<std::string> sources;
};

// `kernel_of` has for each launch its number among `details.sources`, or -1.
void add_steps(Details& details, const LoopProgram& program, const std::vector<Launch>& launches,
               const MemoryPlan& memory, const std::vector<int>& kernel_of);

std::string to_html(const Graph& graph, const Report& report, const Details& details);

}  // namespace graphopt::report
