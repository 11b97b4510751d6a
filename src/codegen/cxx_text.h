// Numbers and conditions as C++.
#pragma once

#include <functional>
#include <string>

#include "graphopt/sym.h"

namespace graphopt {

// Gives an integer as an expression that binds at least as tightly as a sum.
using IntegerSpeller = std::function<std::string(const Sym&)>;

std::string cxx_integer(int64_t value);
std::string cxx_double(double value);
std::string cxx(const Real& value, const IntegerSpeller& spell);
std::string cxx(const Condition& condition, const IntegerSpeller& spell);

}  // namespace graphopt
