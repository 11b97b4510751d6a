// What the driver reports once a graph becomes a program.
#pragma once

#include "codegen/source.h"
#include "graphopt/compile.h"

namespace graphopt {

void survey_program(const std::vector<Launch>& launches, const MemoryPlan& memory,
                    const Source& source, Report& report);

// Counts the calls of a subgraph among those of the graph around it.
void add_calls(Report& outer, const Report& inner);

// Sums the counts, and keeps the larger arena.
void add_entry_point(Report& all, const Report& other);

}  // namespace graphopt
