// The last way down, for ops that the CPU generates but that another target may lack.
#pragma once

#include <vector>

#include "graphopt/builder.h"

namespace graphopt::targets {

struct Expansion {
  // The result from more basic ATen ops, or null if the call is not covered.
  Value* (*build)(Builder&, const Call&);
  // Whether it gives the result's layout and aliasing too, so that it needs no copy.
  bool is_exact = false;
};

// Null if the op has none.
const Expansion* find_expansion(const Op& op);

}  // namespace graphopt::targets
