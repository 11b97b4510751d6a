// Keeps sizes small. A slice or a split mentions its operand's size twice, so a chain of them would
// otherwise double the expression at each step.
#pragma once

#include "graphopt/sym.h"

namespace graphopt {

// How many atoms it has, with those inside others, and counting each time that one occurs.
int weight(const Sym& value);

// The same size with less weight, if one is found: n - min(n, 1) is max(n - 1, 0), and
// n - (n + 1)//2 is n//2. An index, which has loop variables, is left as it is.
Sym tightened(Sym size);

// The quotient of a minimum or a maximum by a positive number, if dividing each of its operands
// gives less weight: max(n, 1)//2 is n//2.
std::optional<Sym> divided_inside(const Sym& size, int64_t divisor);

// Throws an UnsupportedError for a size that is too heavy to work with.
Sym compound(Atom atom);

}  // namespace graphopt
