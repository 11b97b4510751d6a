// The rules that put an op together from its pieces.
#pragma once

#include <set>
#include <string>

namespace graphopt::rules {

// Without overloads, as in "aten.gelu".
using OpNames = std::set<std::string, std::less<>>;

// A rule file for those of the ops that have rules.
std::string built_in_rules(const OpNames& wanted, bool replaces_backward);

}  // namespace graphopt::rules
