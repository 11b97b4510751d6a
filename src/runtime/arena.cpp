#include "runtime/arena.h"

#include <algorithm>
#include <vector>

#include "graphopt/abi.h"
#include "runtime/support/work.h"

namespace graphopt::runtime {
namespace {

// Tensors a whole number of pages apart would fight over the same cache sets, element for element.
int64_t padded(int64_t bytes) {
  constexpr int64_t kPage = 4096;
  constexpr int64_t kSkew = 5 * GRAPHOPT_ARENA_ALIGNMENT;
  return round_up(bytes, GRAPHOPT_ARENA_ALIGNMENT) +
         (bytes >= 4 * kPage && bytes % kPage == 0 ? kSkew : 0);
}

}  // namespace

// The largest blocks go first, each into the lowest gap that it fits.
int64_t place_blocks(std::span<ArenaBlock> blocks) {
  std::vector<ArenaBlock*> by_size;
  for (ArenaBlock& block : blocks) {
    if (block.bytes > 0) by_size.push_back(&block);
  }
  std::ranges::stable_sort(by_size, std::greater(), &ArenaBlock::bytes);
  std::vector<ArenaBlock> by_offset;
  int64_t span = 0;
  for (ArenaBlock* block : by_size) {
    const int64_t bytes = padded(block->bytes);
    block->offset = 0;
    for (const ArenaBlock& other : by_offset) {
      if (other.offset >= block->offset + bytes) break;
      if (other.first_step <= block->last_step && block->first_step <= other.last_step) {
        block->offset = std::max(block->offset, other.offset + other.bytes);
      }
    }
    by_offset.insert(std::ranges::upper_bound(by_offset, block->offset, {}, &ArenaBlock::offset),
                     {bytes, block->first_step, block->last_step, block->offset});
    span = std::max(span, block->offset + bytes);
  }
  return span;
}

}  // namespace graphopt::runtime
