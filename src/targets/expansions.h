// The last way down, for ops that the CPU generates but that another target may lack.
#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "graphopt/builder.h"

namespace graphopt::targets {

struct Expansion {
  // The results from more basic ATen ops, or none if the call is not covered.
  std::function<std::vector<Value*>(Builder&, const Call&)> build;
  // Whether it gives the results' layout and aliasing too, so that they need no copy.
  bool is_exact = false;
};

// By the name that an op's overloads share.
using Expansions = std::map<std::string_view, Expansion>;
void add_movement_expansions(Expansions& table);

// Null if the op has none.
const Expansion* find_expansion(const Op& op);

}  // namespace graphopt::targets
