#pragma once

#include <memory>
#include <vector>

#include "graphopt/read.h"

namespace graphopt {

// A graph whose inputs are as the hints say. Throws an InputError if it was not captured for them.
std::unique_ptr<Graph> specialize(const Graph& graph, const std::vector<ShapeHint>& hints,
                                  const std::shared_ptr<OpTable>& ops);

}  // namespace graphopt
