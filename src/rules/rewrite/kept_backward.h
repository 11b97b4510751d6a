// The rewrites after which the model's backward cannot be right. Each check throws an InputError.
#pragma once

#include <vector>

#include "rules/rewrite/rewriter.h"

namespace graphopt::rules {

// Backward must not need random numbers that forward no longer uses.
void check_random_numbers(Graph& graph, const Rewrite& rewrite);

// A replacement without a derivative must stand for the value that it replaces.
void check_kept_backwards(Graph& graph, const std::vector<Rewrite>& rewrites);

}  // namespace graphopt::rules
