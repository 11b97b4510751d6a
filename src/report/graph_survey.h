// The report's figures about the graph, and the checks on those.
#pragma once

#include "graphopt/compile.h"

namespace graphopt {

void survey_input(const Graph& graph, Report& report);
void survey_result(const Graph& graph, const Target& target, Report& report);
// Throws a CheckError for a count that was expected otherwise.
void survey_rules(const std::vector<RuleReport>& rules, const CompileOptions& options,
                  Report& report);
void refuse_fallbacks(const Graph& graph, const Target& target);

}  // namespace graphopt
