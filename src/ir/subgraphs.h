#pragma once

#include "graphopt/op.h"

namespace graphopt {

// Whether the op has Subgraph arguments.
inline bool is_control_flow(const Op& op) { return op.name_space() == "higher_order"; }

}  // namespace graphopt
