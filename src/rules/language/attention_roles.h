// Tells queries from keys, by how attention uses them.
#pragma once

#include "graphopt/graph.h"

namespace graphopt::rules {

// Whether the value reaches the first, or the second, operand of attention's first product. On its
// way it may be viewed, cast, scaled, normalized, or joined to a cache.
bool is_query(const Value& value);
bool is_key(const Value& value);

}  // namespace graphopt::rules
