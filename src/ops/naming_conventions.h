#pragma once

#include "graphopt/op.h"

namespace graphopt::ops {

// Sets the traits for which PyTorch has no tag, but which it states by how it names an op. So they
// are known for the ops that only libtorch defines, too.
void add_traits_from_name(Op& op);

}  // namespace graphopt::ops
