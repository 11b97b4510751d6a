#pragma once

#include "driver/stages.h"
#include "rules/engine.h"

namespace graphopt {

// The engine for the options' rules.
rules::Engine start_engine(Graph& graph, const CompileOptions& options);

// Runs the passes over the graph, and adds what they did to the report.
void optimize(Graph& graph, rules::Engine& engine, const CompileOptions& options, Stages& stages);

}  // namespace graphopt
