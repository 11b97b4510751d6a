#pragma once

#include "codegen/kernel.h"

namespace graphopt::cpu {

// Finds the kernels that are pointwise in the result of a product or a convolution. Each moves to
// just after that routine, gets its rows and columns as its axes, and is marked as its epilogue.
void attach_epilogues(std::vector<Launch>& launches, const std::vector<Buffer>& buffers);

}  // namespace graphopt::cpu
