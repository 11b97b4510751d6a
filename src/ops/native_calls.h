// Ops that a user's C function computes.
#pragma once

#include <memory>

#include "graphopt/graph.h"

namespace graphopt::ops {

void lower_natively(Lowering& lowering, const Node& node,
                    std::shared_ptr<const NativeFunction> function);

}  // namespace graphopt::ops
