#pragma once

#include <limits>

#include "driver/stages.h"
#include "rules/engine.h"

namespace graphopt {

// The engine for the options' rules. It stops after `most_steps` rewrites, so that --verify can
// find the first wrong one.
rules::Engine start_engine(Graph& graph, const CompileOptions& options,
                           size_t most_steps = std::numeric_limits<size_t>::max());

// Runs the passes over the graph, and adds what they did to the report.
void optimize(Graph& graph, rules::Engine& engine, const CompileOptions& options, Stages& stages);

}  // namespace graphopt
