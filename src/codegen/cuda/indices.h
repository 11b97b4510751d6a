// What can be proved of a kernel's indices, or left for each plan to check.
#pragma once

#include "codegen/kernel.h"

namespace graphopt::cuda {

// Whether a load or a store is one aligned access for each `width` steps of `axis`, at the example
// sizes. If so, it is at all sizes for which what is added to `remainders` is 0.
bool can_pack(const ExprNode& access, const Atom& axis, int width, Shape& remainders);

// Not negative, and 0 at the sizes for which all of the kernel's index arithmetic fits 32 bits.
Sym excess_over_32_bits(const Kernel& kernel);

}  // namespace graphopt::cuda
