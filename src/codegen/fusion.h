#pragma once

#include "codegen/kernel.h"

namespace graphopt {

// Groups computations into kernels. Each joins the earlier kernel with which it shares the most
// memory traffic, if their addresses show that they walk their elements in step.
std::vector<Launch> fuse(const LoopProgram& program);

}  // namespace graphopt
