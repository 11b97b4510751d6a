// A branch or a loop's body is an argument of its node, as JSON text.
#pragma once

#include "graphopt/op.h"

namespace graphopt {

inline bool is_control_flow(const Op& op) { return op.name_space() == "higher_order"; }

inline bool is_subgraph(const Op& op, size_t parameter) {
  return is_control_flow(op) && op.schema.parameters[parameter].name.ends_with("_graph");
}

}  // namespace graphopt
