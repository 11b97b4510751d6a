#pragma once

#include <functional>
#include <string>

#include "graphopt/graph.h"

namespace graphopt {

// "aten.add.Tensor(%x, %y)", as in the text form. `name` spells a tensor; see to_string(Arg).
std::string call_text(const Node& node, const std::function<std::string(const Value&)>& name = {});

}  // namespace graphopt
