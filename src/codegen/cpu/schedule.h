// How a CPU runs a kernel: threads share out its rows, and the last axis is walked in vectors.
#pragma once

#include "codegen/kernel.h"

namespace graphopt::cpu {

// Every vector's lane count divides this.
inline constexpr int64_t kMostLanes = 16;

// Gives every kernel rows and at least one inner axis. A column reduction is made to accumulate
// each part of the rows apart, in a buffer that is added here, and a routine then combines those.
std::vector<Launch> schedule(std::vector<Launch> launches, std::vector<Buffer>& buffers);

// Zero if the kernel has no column reduction. It does not depend on the number of threads, so
// neither do the results.
Sym rows_per_part(const Kernel& kernel);

// In the units of runtime/work.h.
Sym work(const Kernel& kernel);

}  // namespace graphopt::cpu
