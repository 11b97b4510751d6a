// Transforms stored weights at compile time, so that a library holds only what comes of them.
#pragma once

#include "graphopt/compile.h"

namespace graphopt {

// Rules have made the values whose ids are at least `first_new_value`.
void fold_stored_weights(Graph& graph, size_t first_new_value, const CompileOptions& options,
                         Report& report);

}  // namespace graphopt
