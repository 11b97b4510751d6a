// The steps of compile(), for callers that read and write files around them.
#pragma once

#include <filesystem>

#include "driver/stages.h"
#include "graphopt/compile.h"

namespace graphopt {

void check_options(const CompileOptions& options);

// Checks no budget. `archive` is the .pt2 or TorchScript file that `graph` was read from, or empty.
Compilation compile_in(Stages& stages, Graph& graph, const CompileOptions& options,
                       const std::filesystem::path& archive);

}  // namespace graphopt
