#include "codegen/cuda/schedule.h"

#include <algorithm>
#include <bit>

#include "codegen/cuda/indices.h"
#include "codegen/cuda/long_rows.h"
#include "codegen/fusion.h"
#include "codegen/transposes.h"
#include "support/size_arithmetic.h"

namespace graphopt::cuda {
namespace {

using Kind = Computation::Kind;

constexpr int kWarp = 32;
// Threads in a block: 8 warps, of which a multiprocessor holds several blocks at once.
constexpr int kBlock = 256;
// Threads on one row: half of CUDA's limit for a block, which leaves each 128 registers.
constexpr int kMostLanes = 512;
// A few for each multiprocessor of a large GPU.
constexpr int64_t kEnoughBlocks = 512;
// With this many rows the GPU is busy anyway, so fewer threads can share each row.
constexpr int64_t kManyRows = 2048;
// For a kernel that reduces both rows and columns, whose threads hold the row in registers.
constexpr int64_t kLongestMixedRow = 4096;
// A thread's loop over a row is unrolled up to this many steps, each of which costs registers.
constexpr int64_t kMostSteps = 4;
// The 32-bit registers in which a thread may hold values between stages, without risking spills.
constexpr int64_t kMostKeptWords = 32;

int power_of_two(int64_t least, int limit) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(least, 1, limit))));
}

// How many adjacent elements each thread takes. More than one pays only if at least half of the
// accesses can be wide, since the remaining narrow ones are then no longer coalesced.
int choose_width(const Kernel& kernel) {
  const Sym last = axes(kernel.extents).back();
  if (last.atom() == nullptr) return 1;
  std::vector<ExprNode> sequential;
  int widest = 0;
  int narrowest_float = 8;
  kernel.for_each_node([&](const ExprNode& node) {
    const auto linear = as_linear(node.index, *last.atom());
    if (node.kind != ExprNode::Kind::Load || !linear || linear->slope != 1) return;
    sequential.push_back(node);
    widest = std::max(widest, byte_size(node.dtype));
    if (is_float(node.dtype)) narrowest_float = std::min(narrowest_float, byte_size(node.dtype));
  });
  for (int width = widest <= 2 || (narrowest_float == 2 && widest <= 4) ? 8 : 4; width > 1;
       width /= 2) {
    Shape unused;
    const auto packed = std::ranges::count_if(sequential, [&](const ExprNode& node) {
      return can_pack(node, *last.atom(), width, unused);
    });
    if (kernel.extents.back().example() % width == 0 && packed > 0 &&
        2 * packed >= std::ssize(sequential))
      return width;
  }
  return 1;
}

Grid flat_grid(const Kernel& kernel, int width) {
  const Sym elements = product(kernel.extents);
  const int threads =
      elements.is_constant() ? power_of_two(elements.example() / width, kBlock) : kBlock;
  const int64_t span = int64_t{threads} * width;
  return {Grid::Form::Flat, threads, threads, width, span, ceildiv(elements, span)};
}

Grid transposing_grid(const Kernel& kernel) {
  Shape squares = kernel.extents;
  for (Sym& extent : std::span(squares).last(2)) extent = ceildiv(extent, kTransposeTile);
  return {.form = Grid::Form::Transposing, .lanes = kTransposeTile, .parts = product(squares)};
}

Grid scan_grid(const Kernel& kernel) {
  const int64_t rows = kernel.rows().example();
  const Sym last = axes(kernel.extents).back();
  const auto along = last.atom() != nullptr
                         ? as_linear(kernel.members[0].computation.target->index, *last.atom())
                         : std::nullopt;
  // Where the rows lie side by side, a thread for each reads in order.
  const bool is_across = rows >= kManyRows && !(along && along->slope == 1);
  const int most_lanes = rows >= kEnoughBlocks ? kWarp : kBlock;
  Grid grid{.form = Grid::Form::Scan,
            .lanes = is_across ? 1 : power_of_two(kernel.row_length().example(), most_lanes)};
  grid.parts = ceildiv(kernel.rows(), grid.groups());
  return grid;
}

Sym column_parts(const Kernel& kernel, const Grid& grid, int64_t rows_per_group) {
  const int64_t most =
      std::max<int64_t>(kEnoughBlocks / std::max<int64_t>(grid.spans.example(), 1), 1);
  return max(min(ceildiv(kernel.rows(), grid.groups() * rows_per_group), most), 1);
}

// Nothing needs a whole row, so blocks share the columns as well as the rows.
Grid column_grid(const Kernel& kernel) {
  constexpr int kFewestLanes = 8;        // With 16 bytes each, they read a whole cache line.
  constexpr int64_t kRowsPerGroup = 16;  // enough to dwarf the writing of the partial results
  Grid grid{.form = Grid::Form::Rows, .width = choose_width(kernel)};
  const int64_t packs = kernel.row_length().example() / grid.width;
  const int lanes = std::max(power_of_two(packs / kWarp, kWarp), kFewestLanes);
  grid.lanes = std::min(std::max(lanes, kBlock / power_of_two(kernel.rows().example(), kBlock)),
                        power_of_two(packs, kBlock));
  grid.span = grid.lanes * grid.width;
  grid.spans = ceildiv(kernel.row_length(), *grid.span);
  grid.parts = column_parts(kernel, grid, kRowsPerGroup);
  return grid;
}

// A value that a later stage needs waits in registers if it fits, and otherwise in memory.
void place_values_between_stages(Kernel& kernel, Grid& grid) {
  int64_t words = 0;
  for (Member& member : kernel.members) {
    if (member.needs_whole_rows() || !is_needed_later(kernel, member)) continue;
    words += grid.span.value_or(0) / grid.lanes *
             ceil_div(byte_size(member.computation.value->dtype), 4);
    if (grid.span && words <= kMostKeptWords) {
      grid.kept.insert(member.buffer());
    } else {
      member.is_stored = true;
    }
  }
}

Grid row_grid(Kernel& kernel) {
  constexpr int64_t kMixedRowsPerGroup = 2;
  const bool is_mixed = std::ranges::any_of(kernel.members, &Member::reduces_columns);
  const Sym length = kernel.row_length();
  Grid grid{.form = Grid::Form::Rows, .width = choose_width(kernel)};
  const int64_t packs = length.example() / grid.width;
  const int64_t elements_each = kernel.rows().example() >= kManyRows && !is_mixed ? 16 : 8;
  const int64_t wanted_steps = std::min(elements_each / grid.width, kMostSteps);
  grid.lanes =
      std::max(power_of_two(ceil_div(packs, wanted_steps), kMostLanes), power_of_two(packs, kWarp));
  grid.threads = std::max(grid.lanes, is_mixed ? kBlock : kBlock / 2);
  const int64_t steps = std::max<int64_t>(ceil_div(packs, grid.lanes), 1);
  if (is_mixed || (length.is_constant() && steps <= kMostSteps))
    grid.span = steps * grid.lanes * grid.width;
  grid.parts = is_mixed ? column_parts(kernel, grid, kMixedRowsPerGroup)
                        : ceildiv(kernel.rows(), grid.groups());
  place_values_between_stages(kernel, grid);
  return grid;
}

// One thread makes all the updates that may meet, in their order.
Grid ordered_grid(const Kernel& kernel) {
  return {.form = Grid::Form::Rows,
          .threads = kWarp,
          .lanes = 1,
          .parts = ceildiv(kernel.rows(), kWarp)};
}

Grid choose_grid(Kernel& kernel, bool is_deterministic) {
  if (is_deterministic && depends_on_order(kernel.members.front().computation))
    return ordered_grid(kernel);
  const Kind first = kernel.members.front().computation.kind;
  if (kernel.split.value_or(0) == kernel.extents.size()) kernel.extents.emplace_back(1);
  if (first == Kind::Scatter) return flat_grid(kernel, 1);
  if (first == Kind::Scan) return scan_grid(kernel);
  if (!kernel.split) {
    return turn_towards_transposes(kernel) ? transposing_grid(kernel)
                                           : flat_grid(kernel, choose_width(kernel));
  }
  return std::ranges::any_of(kernel.members, &Member::needs_whole_rows) ? row_grid(kernel)
                                                                        : column_grid(kernel);
}

// Has each block write its own totals of the columns, and returns the kernel that combines those.
std::optional<Kernel> finish_columns(Kernel& kernel, const Sym& parts,
                                     std::vector<Buffer>& buffers) {
  Kernel finish{.extents = {parts, kernel.row_length()}, .split = 1};
  const std::vector<Sym> at = axes(finish.extents);
  for (Member& member : kernel.members) {
    if (parts == 1 || !member.reduces_columns()) continue;
    const auto element = [&](const Sym& index) {
      return Expr({.kind = ExprNode::Kind::Load,
                   .dtype = member.computation.target->dtype,
                   .id = member.buffer(),
                   .index = index});
    };
    const Expr result = element(at[1]);
    reduce_in_parts(kernel, member, parts, buffers);
    member.is_stored = true;
    finish.members.push_back({{Kind::ColumnReduce, finish.extents, 1, member.computation.combiner,
                               element(linearize(at, finish.extents)), result}});
  }
  if (finish.members.empty()) return std::nullopt;
  Grid grid = column_grid(finish);
  grid.parts = 1;
  finish.schedule = std::move(grid);
  return finish;
}

}  // namespace

bool depends_on_order(const Computation& scatter) {
  if (scatter.kind != Computation::Kind::Scatter || scatter.split == scatter.extents.size())
    return false;
  return !scatter.combiner ||
         (is_float(scatter.target->dtype) && *scatter.combiner <= Combiner::Product);
}

std::vector<Launch> schedule(LoopProgram& program, bool is_deterministic) {
  split_long_rows(program);
  std::vector<Launch> scheduled;
  for (Launch& launch : fuse(program, kLongestMixedRow)) {
    std::optional<Kernel> finish;
    if (Kernel* kernel = std::get_if<Kernel>(&launch.work)) {
      const Grid grid = choose_grid(*kernel, is_deterministic);
      if (grid.form == Grid::Form::Rows)
        finish = finish_columns(*kernel, grid.parts, program.buffers);
      kernel->schedule = grid;
    }
    scheduled.push_back(launch);
    if (finish) scheduled.push_back({*std::move(finish), launch.phase, launch.node});
  }
  return scheduled;
}

}  // namespace graphopt::cuda
