#pragma once

#include <functional>
#include <string>

#include "frontend/torch/numbers.h"

namespace graphopt::readers {

// Reads sympy's srepr, such as "Add(Symbol('s0', integer=True), Integer(-2))".
Number parse_sympy(const std::string& text, const std::function<Sym(const std::string&)>& symbol);

}  // namespace graphopt::readers
