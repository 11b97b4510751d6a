#pragma once

#include <functional>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::readers {

// The types of a call whose sizes are all fixed.
using Probe = std::function<Types(const Call&)>;

// The types of a symbolic call, if at several sets of sizes each size of a result is a constant,
// or the same size of an operand. Otherwise throws an UnsupportedError.
Types types_by_probing(const Call& call, const Probe& probe);

}  // namespace graphopt::readers
