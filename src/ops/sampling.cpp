// Samples an image at the positions in a grid.
#include "ops/formula.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {
namespace {

using X = const Operands&;

enum : uint8_t { kBilinear, kNearest };
enum : uint8_t { kZeros, kBorder, kReflection };

// One of the grid's coordinates, in pixels of an axis of that size.
Var position(X x, int coordinate, const Sym& size) {
  const bool aligns = x.flag("align_corners");
  const Real span = Real(aligns ? size - 1 : size);
  const double start = aligns ? 0 : -0.5;
  Var at = (x.wide("grid")("aten.select.int", {-1, coordinate}) + 1.0) * (span / 2.0);
  if (x.integer("padding_mode") == kReflection) {
    const Real period(Real::Kind::Max, {span * 2.0, 1.0});
    const Var phase = at("aten.abs")("aten.fmod.Scalar", {period});
    at = phase("aten.minimum", {-phase + period});
  }
  at = at + start;
  return x.integer("padding_mode") == kZeros ? at : at("aten.clamp", {0, size - 1});
}

Var grid_sample(X x) {
  require_rank(x.type("input"), 4, 4);
  require_rank(x.type("grid"), 4, 4);
  const int64_t mode = x.integer("interpolation_mode");
  if (!first_is_float(x) || (mode != kBilinear && mode != kNearest))
    fail("it has no formula for this call");
  const Shape& sizes = x["input"].sizes();
  const Var images = x.arange(sizes[0]).reshape({sizes[0], 1, 1});
  const auto pixels = [&](const Var& row, const Var& column) {
    const auto is_within = [](const Var& at, const Sym& size) {
      return at("aten.ge.Scalar", {0})("aten.logical_and", {at("aten.lt.Scalar", {size})});
    };
    const Var is_inside =
        is_within(row, sizes[2])("aten.logical_and", {is_within(column, sizes[3])});
    const auto index = [&](const Var& at) { return at.where(is_inside, 0).to(DType::I64); };
    return x.wide("input")("aten.index.Tensor", {Arg::List{images, {}, index(row), index(column)}})
        .where(is_inside("aten.unsqueeze", {-1}), 0);
  };
  const Var down = position(x, 1, sizes[2]);
  const Var across = position(x, 0, sizes[3]);
  const auto blend = [](const Var& at, const auto& sample) {
    const Var low = at("aten.floor");
    const Var share = (at - low)("aten.unsqueeze", {-1});
    const Var first = sample(low) * (-share + 1.0);
    return first + sample(low + 1.0) * share;
  };
  const Var samples =
      mode == kNearest
          ? pixels(down("aten.round"), across("aten.round"))
          : blend(down, [&](const Var& row) {
              return blend(across, [&](const Var& column) { return pixels(row, column); });
            });
  return samples("aten.permute", {std::vector{0, 3, 1, 2}}).to(x["input"].dtype());
}

std::vector<Requirement> requirements() {
  return {
      {"grid_sampler_2d", one_dtype({"input", "grid"})},
  };
}

}  // namespace

void define_sampling(OpTable& table) {
  define(table,
         {"grid_sampler_2d(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, "
          "bool align_corners)"},
         formula(grid_sample));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
