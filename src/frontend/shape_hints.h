// Matches hints with a model's inputs.
#pragma once

#include <string>
#include <vector>

#include "graphopt/read.h"

namespace graphopt {

// For each of `names`, its hint or null. A position counts among `arguments`, which index `names`.
std::vector<const ShapeHint*> assign_hints(const std::vector<ShapeHint>& hints,
                                           const std::vector<std::string>& names,
                                           const std::vector<size_t>& arguments);

// The hint that would give an input this type.
ShapeHint hint_for(std::string input, const TensorType& type);

}  // namespace graphopt
