#include "runtime/arena.h"

#include <algorithm>
#include <new>
#include <vector>

#include "graphopt/abi.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

// Tensors a whole number of pages apart would fight over the same cache sets, element for element.
int64_t padded(int64_t bytes) {
  constexpr int64_t kPage = 4096;
  constexpr int64_t kSkew = 5 * GRAPHOPT_ARENA_ALIGNMENT;
  return round_up(bytes, GRAPHOPT_ARENA_ALIGNMENT) +
         (bytes >= 4 * kPage && bytes % kPage == 0 ? kSkew : 0);
}

std::vector<ArenaBlock*> largest_first(std::span<ArenaBlock> blocks) {
  std::vector<ArenaBlock*> by_size;
  for (ArenaBlock& block : blocks) {
    if (block.bytes > 0) by_size.push_back(&block);
  }
  std::ranges::stable_sort(by_size, std::greater(), &ArenaBlock::bytes);
  return by_size;
}

class Occupancy {
 public:
  [[nodiscard]] int64_t lowest_gap(const ArenaBlock& block) const {
    int64_t offset = 0;
    for (const ArenaBlock& other : by_offset_) {
      if (other.offset >= offset + padded(block.bytes)) break;
      if (other.first_step <= block.last_step && block.first_step <= other.last_step)
        offset = std::max(offset, other.offset + other.bytes);
    }
    return offset;
  }

  void add(ArenaBlock block) {
    block.bytes = padded(block.bytes);
    by_offset_.insert(std::ranges::upper_bound(by_offset_, block.offset, {}, &ArenaBlock::offset),
                      block);
  }

 private:
  std::vector<ArenaBlock> by_offset_;
};

}  // namespace

AlignedBytes allocate_aligned(int64_t bytes) {
  constexpr std::align_val_t kAlignment{GRAPHOPT_ARENA_ALIGNMENT};
  return {bytes > 0 ? static_cast<char*>(operator new(bytes, kAlignment)) : nullptr,
          [](void* memory) { operator delete(memory, kAlignment); }};
}

bool is_addressable(std::span<const ArenaBlock> blocks) {
  int64_t room = int64_t{1} << 60;
  for (const ArenaBlock& block : blocks) {
    if (block.bytes > room) return false;
    room -= std::max<int64_t>(block.bytes, 0);
  }
  return true;
}

// The largest blocks go first, each into the lowest gap that it fits.
int64_t place_blocks(std::span<ArenaBlock> blocks) {
  Occupancy occupancy;
  int64_t span = 0;
  for (ArenaBlock* block : largest_first(blocks)) {
    block->offset = occupancy.lowest_gap(*block);
    occupancy.add(*block);
    span = std::max(span, block->offset + padded(block->bytes));
  }
  return span;
}

void place_in_gaps(std::span<ArenaBlock> guests, std::span<const ArenaBlock> blocks, int64_t span) {
  Occupancy occupancy;
  for (const ArenaBlock& block : blocks) {
    if (block.bytes > 0) occupancy.add(block);
  }
  for (ArenaBlock& guest : guests) guest.offset = -1;
  for (ArenaBlock* guest : largest_first(guests)) {
    const int64_t offset = occupancy.lowest_gap(*guest);
    if (offset + guest->bytes > span) continue;
    guest->offset = offset;
    occupancy.add(*guest);
  }
}

}  // namespace graphopt::runtime
