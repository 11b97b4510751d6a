// Resampling of the dims after the first two. An output element is a weighted sum of a few taps
// along each, and backward adds the same weights to the same places.
#include <algorithm>
#include <array>
#include <bit>

#include "ops/expansion.h"
#include "ops/gathered.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

enum class Filter : uint8_t { Nearest, NearestExact, Linear, Cubic };

constexpr int kLeadingDims = 2;

bool is_nearest(Filter filter) {
  return filter == Filter::Nearest || filter == Filter::NearestExact;
}

struct Axis {
  Sym input;
  Sym output;
  std::optional<Real> factor;  // as the caller gave it; the output's size is rounded

  [[nodiscard]] bool is_scaled_by(int64_t whole) const {
    return output == input * whole && (!factor || *factor == Real(static_cast<double>(whole)));
  }

  // How often each element repeats, if eager's arithmetic in floats is exact.
  [[nodiscard]] std::optional<int64_t> repeats() const {
    const int64_t ratio = output.example() / input.example();
    const bool is_exact = std::has_single_bit(static_cast<uint64_t>(ratio)) && is_scaled_by(ratio);
    return is_exact ? std::optional(ratio) : std::nullopt;
  }

  // Some of eager's kernels ignore the factor when the size stays or doubles, and others do not.
  [[nodiscard]] bool has_one_meaning() const {
    return !factor || repeats() || always(not_equal(output, input) && not_equal(output, 2 * input));
  }
};

// An input element, and its share in an output element. A null weight is 1.
struct Tap {
  Expr position;
  Expr weight;
};

class Resampling {
 public:
  Resampling(const Call& call, Filter filter)
      : filter_(filter),
        aligns_corners_(call.flag("align_corners")),
        operand_(call.args()[0].as<Value*>()),
        input_(call.has("input_size") ? call.syms("input_size") : operand_->type().sizes) {
    const int dims = call.op().schema.parameters[1].list_size;
    const Shape wanted = call.syms("output_size");
    if (std::ssize(wanted) != dims || std::ssize(input_) != kLeadingDims + dims)
      fail("it needs an input of {} dims, and {} output sizes", kLeadingDims + dims, dims);
    for (int d = 0; d < dims; ++d) {
      Axis& axis = axes_.emplace_back(input_[kLeadingDims + d], wanted[d]);
      call.require(less(0, axis.input) && less(0, axis.output), "sizes above 0");
      const Arg& factor = call.args().last(dims)[d];
      if (!factor.is_none() && factor.to_real().example() > 0) axis.factor = factor.to_real();
    }
    output_ = joined(part(input_, 0, kLeadingDims), wanted);
  }

  [[nodiscard]] Value* operand() const { return operand_; }
  [[nodiscard]] DType dtype() const { return compute_dtype(operand_->type().dtype); }
  [[nodiscard]] const Shape& input() const { return input_; }
  [[nodiscard]] const Shape& output() const { return output_; }
  [[nodiscard]] TensorType type(const Shape& sizes) const {
    return dense_type(operand_->type().dtype, sizes, suggested_order(operand_->type()));
  }

  // Along each axis, if the whole op only repeats elements.
  [[nodiscard]] std::optional<Shape> repeats() const {
    Shape counts;
    for (const Axis& axis : axes_) {
      const auto count = axis.repeats();
      if (!count || !is_nearest(filter_)) return std::nullopt;
      counts.emplace_back(*count);
    }
    return counts;
  }

  [[nodiscard]] bool is_covered() const {
    if (repeats()) return is_float(dtype());
    // For f64, eager's kernels also disagree on the precision of the nearest position.
    return is_float(dtype()) && !(is_nearest(filter_) && dtype() == DType::F64) &&
           std::ranges::all_of(axes_, &Axis::has_one_meaning);
  }

  [[nodiscard]] int taps_per_axis() const {
    if (is_nearest(filter_)) return 1;
    return filter_ == Filter::Linear ? 2 : 4;
  }

  // `index` is the output's, along `dim`.
  [[nodiscard]] std::vector<Tap> taps(Lowering& lowering, int dim, const Sym& index) const {
    const Axis& axis = axes_[dim - kLeadingDims];
    const Expr target = cast(lowering.index_value(index), dtype());
    const Expr last = cast(integer(axis.input - 1), dtype());
    const auto clamped = [&](const Expr& position) {
      return binary(Primitive::Min, binary(Primitive::Max, position, 0.0), last);
    };
    const auto tap = [&](const Expr& position, const Expr& weight) {
      return Tap{cast(clamped(position), DType::I64), weight};
    };
    if (is_nearest(filter_))
      return {tap((filter_ == Filter::Nearest ? target : target + 0.5) * step(axis), {})};

    Expr source = aligns_corners_ ? step(axis) * target : step(axis) * (target + 0.5) - 0.5;
    if (filter_ == Filter::Linear) source = binary(Primitive::Max, source, 0.0);
    const Expr left = binary(Primitive::Min, apply(Primitive::Floor, {source}), last);
    const Expr t = binary(Primitive::Min, source - left, 1.0);
    if (filter_ == Filter::Linear) return {tap(left, 1.0 - t), tap(left + 1.0, t)};
    return {tap(left - 1.0, outer_cubic(t + 1.0)), tap(left, inner_cubic(t)),
            tap(left + 1.0, inner_cubic(1.0 - t)), tap(left + 2.0, outer_cubic(2.0 - t))};
  }

 private:
  // Keys' kernel, at distances up to 1 and from 1 to 2.
  static constexpr double kSlope = -0.75;
  static Expr inner_cubic(const Expr& x) { return ((kSlope + 2) * x - (kSlope + 3)) * x * x + 1.0; }
  static Expr outer_cubic(const Expr& x) {
    return ((kSlope * x - 5 * kSlope) * x + 8 * kSlope) * x - 4 * kSlope;
  }

  // The distance between neighbouring outputs, in input elements.
  [[nodiscard]] Expr step(const Axis& axis) const {
    if (aligns_corners_)
      return constant(Real(axis.input - 1) / Real(max(axis.output - 1, 1)), dtype());
    return constant(axis.factor ? 1.0 / *axis.factor : Real(axis.input) / Real(axis.output),
                    dtype());
  }

  Filter filter_;
  bool aligns_corners_;
  Value* operand_;
  Shape input_;
  Shape output_;
  std::vector<Axis> axes_;
};

Sym position_of(Lowering& lowering, const Tap& tap, const Sym& size) {
  return lowering.checked_index(tap.position, size, false, "upsampling");
}

Expr weighted(const Expr& value, const Tap& tap) { return tap.weight ? value * tap.weight : value; }

// `index` is the input's before `dim`, and the output's from there on.
Expr interpolate(Lowering& lowering, const Resampling& resampling, const Index& index, int dim) {
  if (dim == std::ssize(index))
    return cast(lowering.read(resampling.operand(), index), resampling.dtype());
  Expr sum;
  for (const Tap& tap : resampling.taps(lowering, dim, index[dim])) {
    const Index moved = replaced(index, dim, position_of(lowering, tap, resampling.input()[dim]));
    const Expr term = weighted(interpolate(lowering, resampling, moved, dim + 1), tap);
    sum = sum ? sum + term : term;
  }
  return sum;
}

void lower_forward(Lowering& lowering, const Node& node, const Resampling& resampling) {
  lowering.materialize(resampling.operand());
  lowering.define(node.result(), [&lowering, &node, resampling](Index index) {
    const auto repeats = resampling.repeats();
    if (!repeats) {
      return cast(interpolate(lowering, resampling, index, kLeadingDims),
                  node.result()->type().dtype);
    }
    for (size_t d = 0; d < repeats->size(); ++d)
      index[kLeadingDims + d] = floordiv(index[kLeadingDims + d], (*repeats)[d]);
    return lowering.read(resampling.operand(), index);
  });
}

void sum_repeats(Lowering& lowering, const Node& node, const Resampling& resampling,
                 const Shape& repeats) {
  const int rank = node.result()->type().rank();
  const Shape sizes = joined(resampling.input(), repeats);
  lowering.reduce(node.result(), sizes, dim_range(rank, static_cast<int>(sizes.size())),
                  Combiner::Sum, [&lowering, resampling, repeats, rank](const Index& both) {
                    Index index = part(both, 0, rank);
                    for (size_t d = 0; d < repeats.size(); ++d)
                      index[kLeadingDims + d] =
                          index[kLeadingDims + d] * repeats[d] + both[rank + d];
                    return cast(lowering.read(resampling.operand(), index), resampling.dtype());
                  });
}

// The loop runs over the gradient's dims, and then over each axis's taps.
void scatter_taps(Lowering& lowering, const Node& node, const Resampling& resampling) {
  const int rank = node.result()->type().rank();
  const Shape sizes =
      joined(resampling.output(), Shape(rank - kLeadingDims, resampling.taps_per_axis()));
  const auto tap_at = [&](const Index& both, int dim) {
    const std::vector<Tap> taps = resampling.taps(lowering, dim, both[dim]);
    Tap chosen = taps[0];
    for (int nth = 1; nth < std::ssize(taps); ++nth) {
      const Expr is_it = lowering.holds(equal(both[rank + dim - kLeadingDims], nth));
      chosen = {select(is_it, taps[nth].position, chosen.position),
                select(is_it, taps[nth].weight, chosen.weight)};
    }
    return chosen;
  };
  const auto position = [&](const Index& both) {
    Index index = part(both, 0, rank);
    for (int dim = kLeadingDims; dim < rank; ++dim)
      index[dim] = position_of(lowering, tap_at(both, dim), resampling.input()[dim]);
    return index;
  };
  const auto share = [&](const Index& both) {
    Expr value = lowering.read(resampling.operand(), part(both, 0, rank));
    for (int dim = kLeadingDims; dim < rank; ++dim) value = weighted(value, tap_at(both, dim));
    return value;
  };
  lowering.scatter(node.result(), nullptr,
                   {sizes, dim_range(kLeadingDims, static_cast<int>(sizes.size())), position, share,
                    Combiner::Sum});
}

Op forward(Filter filter) {
  return {.traits = {.pointwise = true},
          .infer = [=](const Call& call) -> Types {
            const Resampling resampling(call, filter);
            return {resampling.type(resampling.output())};
          },
          .covers = [=](const Call& call) { return Resampling(call, filter).is_covered(); },
          .lower = [=](Lowering& lowering,
                       const Node& node) { lower_forward(lowering, node, {node.call(), filter}); }};
}

Op backward(Filter filter) {
  const auto infer = [=](const Call& call) -> Types {
    const Resampling resampling(call, filter);
    require_same_sizes(call, call.type("grad_output").sizes, resampling.output());
    return {resampling.type(resampling.input())};
  };
  // A scatter would round a half type after every tap.
  const auto covers = [=](const Call& call) {
    const Resampling resampling(call, filter);
    return resampling.is_covered() &&
           (resampling.repeats() || !is_half(call.type("grad_output").dtype));
  };
  const auto lower = [=](Lowering& lowering, const Node& node) {
    const Resampling resampling(node.call(), filter);
    if (const auto repeats = resampling.repeats()) {
      sum_repeats(lowering, node, resampling, *repeats);
    } else {
      scatter_taps(lowering, node, resampling);
    }
  };
  return {.traits = {.reduction = true}, .infer = infer, .covers = covers, .lower = lower};
}

// Core ATen has the .vec overload, which takes either the sizes or both scale factors.
Value* expand_as_vec_overload(const Operands& x) {
  if (x.has("scales_h") != x.has("scales_w")) return nullptr;
  const bool scales = x.has("scales_h");
  std::vector<Arg> args = {x["self"], scales ? Arg() : x.arg("output_size")};
  if (x.has("align_corners")) args.push_back(x.arg("align_corners"));
  args.push_back(scales ? Arg(Arg::List{x.arg("scales_h"), x.arg("scales_w")}) : Arg());
  const Var result = x.call(fmt::format("{}.vec", x.op().family()), args);
  if (!same_example_shape(result.type(), result_type(x))) return nullptr;
  return result;
}

}  // namespace

void define_upsampling(OpTable& table) {
  const auto both = [&](std::string_view name, int dims, Filter filter) {
    constexpr std::array kFactors = {
        "float? scales=None", "float? scales_h=None, float? scales_w=None",
        "float? scales_d=None, float? scales_h=None, float? scales_w=None"};
    const std::string rest = fmt::format("{}{}", is_nearest(filter) ? "" : "bool align_corners, ",
                                         kFactors.at(dims - 1));
    Op op = forward(filter);
    Op gradient = backward(filter);
    op.traits.upsamples = true;
    op.traits.nearest_filter = gradient.traits.nearest_filter = is_nearest(filter);
    if (dims == 2 && (filter == Filter::Nearest || filter == Filter::Linear))
      op = expanding(std::move(op), expand_as_vec_overload);
    define(table,
           {fmt::format("{0}{1}d(Tensor self, SymInt[{1}] output_size, {2})", name, dims, rest)},
           op);
    define(table,
           {fmt::format("{0}{1}d_backward(Tensor grad_output, SymInt[{1}] output_size, "
                        "SymInt[{2}] input_size, {3})",
                        name, dims, kLeadingDims + dims, rest)},
           gradient);
  };
  for (const int dims : {1, 2, 3}) {
    both("upsample_nearest", dims, Filter::Nearest);
    both("_upsample_nearest_exact", dims, Filter::NearestExact);
  }
  both("upsample_linear", 1, Filter::Linear);
  both("upsample_bilinear", 2, Filter::Linear);
  both("upsample_trilinear", 3, Filter::Linear);
  both("upsample_bicubic", 2, Filter::Cubic);
}

}  // namespace graphopt::ops
