#pragma once

#include <limits>

#include "driver/stages.h"
#include "rules/engine.h"

namespace graphopt {

// It stops after `most_steps` rewrites.
rules::Engine start_engine(Graph& graph, const CompileOptions& options,
                           size_t most_steps = std::numeric_limits<size_t>::max());

// The passes over the graph.
void optimize(Graph& graph, rules::Engine& engine, const CompileOptions& options, Stages& stages);

}  // namespace graphopt
