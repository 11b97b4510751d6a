#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace graphopt::runtime {

using AlignedBytes = std::unique_ptr<char, void (*)(void*)>;

// As an arena is aligned. Null for no bytes.
AlignedBytes allocate_aligned(int64_t bytes);

struct ArenaBlock {
  int64_t bytes = 0;
  int first_step = 0;
  int last_step = 0;
  int64_t offset = 0;
};

// Whether even the sum of all the blocks is so far below 2^63 that padding them, and a routine's
// copies of them in a wider dtype, cannot overflow. No machine has that much memory.
bool is_addressable(std::span<const ArenaBlock> blocks);

// Gives each block an aligned offset, such that blocks whose lives overlap do not, and returns the
// bytes that they span.
int64_t place_blocks(std::span<ArenaBlock> blocks);

// Puts as many of `guests` as fit into the gaps that the placed `blocks` leave below `span`. The
// others get an offset of -1.
void place_in_gaps(std::span<ArenaBlock> guests, std::span<const ArenaBlock> blocks, int64_t span);

}  // namespace graphopt::runtime
