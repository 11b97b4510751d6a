// Numbers, sizes and conditions as C++, using the functions in prelude/integers.h.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "graphopt/sym.h"

namespace graphopt {

// Must name every symbol and variable, and may name any other atom.
using AtomNamer = std::function<std::optional<std::string>(const Atom&)>;

std::string cxx_integer(int64_t value);
std::string cxx_double(double value);
std::string cxx(const Sym& value, const AtomNamer& name);
std::string cxx(const Real& value, const AtomNamer& name);
std::string cxx(const Condition& condition, const AtomNamer& name);

}  // namespace graphopt
