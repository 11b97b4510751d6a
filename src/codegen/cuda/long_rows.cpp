#include "codegen/cuda/long_rows.h"

#include <algorithm>
#include <bit>

namespace graphopt::cuda {
namespace {

using Kind = ExprNode::Kind;

constexpr int64_t kEnoughRows = 64;
constexpr int64_t kLongRow = 1 << 15;
constexpr int64_t kShortestPiece = 1 << 12;
constexpr int64_t kMostPieces = 1 << 11;

// Where `condition` is false, it touches no memory and fails no check.
Expr only_where(const Condition& condition, const Expr& value, const Expr& otherwise) {
  if (always(condition)) return value;
  const Expr guarded = rewrite(value, [&](ExprNode& node) {
    if (node.kind == Kind::Load || node.kind == Kind::Bind || node.kind == Kind::Require)
      node.guard = node.guard && condition;
  });
  return select(Expr({.kind = Kind::Holds, .dtype = DType::Bool, .guard = condition}), guarded,
                otherwise);
}

// Leaves in `whole` the reduction over the pieces, and returns that within them.
Computation take_pieces(Computation& whole, std::vector<Buffer>& buffers) {
  const auto split = static_cast<std::ptrdiff_t>(whole.split);
  const Shape inner(whole.extents.begin() + split, whole.extents.end());
  const auto piece = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(
      std::max(product(whole.extents).example() / kMostPieces, kShortestPiece))));
  Shape rows(whole.extents.begin(), whole.extents.begin() + split);
  rows.push_back(ceildiv(product(inner), piece));
  Shape extents = rows;
  extents.emplace_back(piece);

  std::vector<Sym> old_axes = axes(extents);
  const Sym position = old_axes[whole.split] * piece + old_axes.back();
  old_axes.resize(whole.split);
  std::ranges::copy(delinearize(position, inner), std::back_inserter(old_axes));
  const DType dtype = whole.value->dtype;
  const Expr result({.kind = Kind::Load,
                     .dtype = dtype,
                     .id = static_cast<int>(buffers.size()),
                     .index = linearize(axes(rows), rows)});
  buffers.push_back({.dtype = dtype,
                     .elements = product(rows),
                     .name = buffers[whole.buffer()].name + " in pieces"});
  const Expr value =
      only_where(less(position, product(inner)), substitute_axes(whole.value, old_axes),
                 identity(whole.combiner.value(), dtype));
  whole.extents = rows;
  whole.value = result;
  return {whole.kind, extents, rows.size(), whole.combiner, value, result};
}

bool has_few_long_rows(const Computation& computation) {
  const std::span extents(computation.extents);
  return computation.kind == Computation::Kind::RowReduce &&
         product(extents.first(computation.split)).example() < kEnoughRows &&
         product(extents.subspan(computation.split)).example() >= kLongRow;
}

}  // namespace

void split_long_rows(LoopProgram& program) {
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    auto* computation = std::get_if<Computation>(&step.work);
    if (computation != nullptr && has_few_long_rows(*computation))
      steps.push_back({take_pieces(*computation, program.buffers), step.phase, step.node});
    steps.push_back(std::move(step));
  }
  program.steps = std::move(steps);
}

}  // namespace graphopt::cuda
