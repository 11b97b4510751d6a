// The steps of compile(), for callers that read and write files around them.
#pragma once

#include "driver/entry_points.h"
#include "driver/stages.h"
#include "graphopt/compile.h"
#include "support/files.h"

namespace graphopt {

void check_options(const CompileOptions& options);

// Returns what `emit` asks for, and leaves the report in `stages`. Checks no budget.
SharedBytes compile_in(Stages& stages, std::vector<EntryPoint>& entries,
                       const CompileOptions& options, bool has_weights_beside = false);

}  // namespace graphopt
