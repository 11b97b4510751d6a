#pragma once

#include "graphopt/compile.h"

namespace graphopt {

// Throws an InputError for a budget on something that is not measured with these options.
void check_budget_names(const CompileOptions& options);
// Throws a CheckError that lists those that are exceeded.
void check_budgets(const CompileOptions& options, const Report& report);

}  // namespace graphopt
