#pragma once

#include "codegen/kernel.h"

namespace graphopt {

// Groups computations into kernels. Each joins the earlier kernel with which it shares the most
// memory traffic, if their addresses show that they walk their elements in step.
// With `longest_mixed_row`, a kernel reduces both rows and columns only if its rows have a constant
// length of at most that.
std::vector<Launch> fuse(const LoopProgram& program,
                         std::optional<int64_t> longest_mixed_row = std::nullopt);

}  // namespace graphopt
