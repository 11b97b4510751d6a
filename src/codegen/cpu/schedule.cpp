#include "codegen/cpu/schedule.h"

#include <algorithm>

#include "codegen/transposes.h"
#include "loops/access.h"

namespace graphopt::cpu {
namespace {

// Starting a row costs divisions to find its coordinates, so shorter rows are merged.
constexpr int64_t kGoodRowLength = 512;
// Threads share out whole rows, so fewer rows than this are cut into tiles. It gives each of 128
// threads two.
constexpr int64_t kGoodRowCount = 256;
// A small kernel has no use for many threads, so its short rows are merged until this many remain.
constexpr int64_t kFewestMergedRows = 16;
// The length of such a tile: 8 KiB of f32, which dwarfs the cost of starting a row.
constexpr int64_t kTile = 2048;
// The tile of a kernel that transposes: a band of 16 such rows of f32 fits the first-level cache.
constexpr int64_t kBandLength = 256;

// Splits the last axis into tiles, and inserts an axis over the tiles at `position`. Each tile is
// then a row.
void tile_last_axis(Kernel& kernel, int64_t tile, size_t position) {
  const auto at = static_cast<std::ptrdiff_t>(position);
  const Sym length = kernel.extents.back();
  Shape extents = kernel.extents;
  extents.insert(extents.begin() + at, ceildiv(length, tile));
  const Sym start = axes(extents)[position] * tile;
  extents.back() = mod(length, tile) == 0 ? tile : min(tile, length - start);
  std::vector<Sym> old_axes = axes(extents);
  old_axes.back() = start + old_axes.back();
  old_axes.erase(old_axes.begin() + at);
  kernel.reindex(extents, old_axes);
  kernel.split = extents.size() - 1;
}

// Interleaving a few planes, as of an image's colours, would leave most lanes of a vector idle. The
// planes are then walked instead, and the stores are strided.
void walk_along_planes(Kernel& kernel) {
  constexpr int64_t kMostPlanes = 4;
  const size_t rank = kernel.extents.size();
  if (kernel.split || rank < 2 || !always(less_equal(kernel.extents.back(), kMostPlanes)) ||
      kernel.extents[rank - 2].example() < 4 * kMostLanes)
    return;
  const Sym along = axes(kernel.extents)[rank - 2];
  bool reads_planes = false;
  kernel.for_each_node([&](const ExprNode& node) {
    if (node.kind != ExprNode::Kind::Load) return;
    const auto linear = as_linear(node.index, *along.atom());
    reads_planes = reads_planes || (linear && linear->slope == 1 &&
                                    node.index.contains(*axes(kernel.extents).back().atom()));
  });
  if (!reads_planes) return;
  Shape extents = kernel.extents;
  std::swap(extents[rank - 2], extents.back());
  std::vector<Sym> old_axes = axes(extents);
  std::swap(old_axes[rank - 2], old_axes.back());
  kernel.reindex(extents, old_axes);
}

void choose_rows(Kernel& kernel, bool transposes) {
  kernel.split = std::max<size_t>(kernel.extents.size(), 1) - 1;
  if (kernel.extents.empty()) return;
  const Sym& length = kernel.extents.back();
  if (transposes) {
    if (length.example() > 2 * kBandLength) tile_last_axis(kernel, kBandLength, *kernel.split - 1);
    return;
  }
  if (kernel.rows().example() < kGoodRowCount && !always(less_equal(length, 2 * kTile)))
    return tile_last_axis(kernel, kTile, *kernel.split);
  const int64_t fewest =
      std::clamp(product(kernel.extents).example() / kTile / 2, kFewestMergedRows, kGoodRowCount);
  while (*kernel.split > 1 && kernel.row_length().example() < kGoodRowLength &&
         kernel.rows().example() >= fewest * kernel.extents[*kernel.split - 1].example()) {
    --*kernel.split;
  }
}

// Returns the call that combines the parts, if there are several.
std::optional<RoutineCall> accumulate_in_parts(const Kernel& kernel, Member& member,
                                               std::vector<Buffer>& buffers) {
  const Sym parts = ceildiv(kernel.rows(), rows_per_part(kernel));
  if (parts == 1) return std::nullopt;
  const Sym length = kernel.row_length();
  const int result = member.buffer();
  const DType dtype = buffers[result].dtype;
  reduce_in_parts(kernel, member, parts, buffers);
  return RoutineCall{Routines::Combine{
      .partials = Strided{member.buffer(), contiguous_type(dtype, {parts, length})},
      .out = Strided{result, contiguous_type(dtype, {length})},
      .combiner = member.computation.combiner.value()}};
}

}  // namespace

std::vector<Launch> schedule(std::vector<Launch> launches, std::vector<Buffer>& buffers) {
  std::vector<Launch> scheduled;
  for (Launch& launch : launches) {
    std::vector<Launch> combinations;
    if (Kernel* kernel = std::get_if<Kernel>(&launch.work)) {
      const bool transposes = !kernel->is_epilogue && turn_towards_transposes(*kernel);
      if (!transposes && kernel->extents.size() > 1 && kernel->extents.back() != 1)
        walk_along_planes(*kernel);
      if (!kernel->split) choose_rows(*kernel, transposes);
      if (kernel->split == kernel->extents.size()) kernel->extents.emplace_back(1);
      for (Member& member : kernel->members) {
        if (!member.reduces_columns()) continue;
        if (auto call = accumulate_in_parts(*kernel, member, buffers)) {
          combinations.push_back({*std::move(call), launch.phase, launch.node, launch.is_frozen});
        }
      }
    }
    scheduled.push_back(std::move(launch));
    std::ranges::move(combinations, std::back_inserter(scheduled));
  }
  return scheduled;
}

Sym rows_per_part(const Kernel& kernel) {
  // Enough parts to share among threads, each long enough to dwarf its partial results, and short
  // enough to be summed accurately in single precision.
  constexpr int64_t kParts = 128;
  constexpr int64_t kFewestRows = 16;
  constexpr int64_t kMostRows = 256;
  constexpr int64_t kFewestElements = 1 << 14;
  if (std::ranges::none_of(kernel.members, &Member::reduces_columns)) return 0;
  const int64_t fewest =
      std::clamp(kFewestElements / std::max<int64_t>(kernel.row_length().example(), 1), kFewestRows,
                 kMostRows / 4);
  return min(max(ceildiv(kernel.rows(), kParts), fewest), kMostRows);
}

Sym work(const Kernel& kernel) {
  constexpr int64_t kMove = 8;  // the runtime's move_cost
  int64_t per_element = 0;
  for (const Member& member : kernel.members) {
    if (member.is_per_row) continue;
    const ElementCost cost = cost_of(member.computation.value, member.computation.extents);
    per_element += cost.arithmetic + kMove * (cost.streams + 1);
  }
  // A tile's length depends on which tile it is.
  return substitute_axes(product(kernel.extents), Shape(kernel.extents.size())) * per_element;
}

}  // namespace graphopt::cpu
