#pragma once

#include <set>

#include "codegen/kernel.h"

namespace graphopt {

// A stretch of the arena, held from one launch through another. Offsets depend on the sizes, so
// the runtime assigns them.
struct Allocation {
  Sym bytes;
  int first = 0;
  int last = 0;
  int held = -1;  // see AllocationEntry, for the next too
  int heir = -1;
};

struct MemoryPlan {
  std::vector<Allocation> allocations;
  std::vector<int> allocation_of;  // by buffer; -1 for one that is not in the arena
  std::vector<int> saved;          // the buffers in the arena that forward leaves for backward
  bool has_holder = false;
  int held_count = 0;
  int saved_held_count = 0;  // These are the last of `saved`.
  // The buffers of a gradient and of an input whose memory it could take over.
  std::set<std::pair<int, int>> replacements;

  // The most that is held at once, at the example sizes.
  [[nodiscard]] int64_t example_peak() const;
};

// A result takes over the memory of an operand that dies as the result's elements replace it.
// With `may_hold`, tensors that libtorch gives or may keep lie outside the arena.
MemoryPlan plan_memory(const std::vector<Buffer>& buffers, const std::vector<Launch>& launches,
                       bool may_hold = false);

}  // namespace graphopt
