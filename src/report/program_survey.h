// What the driver reports once a graph becomes a program.
#pragma once

#include "codegen/source.h"
#include "graphopt/compile.h"

namespace graphopt {

void survey_program(const std::vector<Launch>& launches, const MemoryPlan& memory,
                    const Source& source, Report& report);

// Counts the calls of a subgraph among those of the graph around it.
void add_calls(Report& outer, const Report& inner);

}  // namespace graphopt
