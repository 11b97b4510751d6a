// Binds the operands of `module(...)` to what one call of a module takes and holds.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <variant>

#include "rules/match/modules.h"

namespace graphopt::rules {

// `current` gives what rewrites have put in a value's place. The names of the attributes that the
// rule asks for are added to `attributes`. Throws an InputError if the rule's positional operands
// could bind in two ways.
std::variant<Site, Miss> match_region(const Rule& rule, const ModuleSelection::Region& region,
                                      const std::function<Value*(Value*)>& current,
                                      std::set<std::string>& attributes);

}  // namespace graphopt::rules
