// Reduces the three convolution routines, plain or transposed, to two problems, and picks an
// algorithm for each.
#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "runtime/convolution/algorithms.h"
#include "runtime/onednn/onednn.h"
#include "runtime/routine.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

// For each slot of an algorithm, the routine's slot that holds that operand.
using Binding = std::array<int, 4>;
constexpr int unbound = -1;

// Hands a routine's operands to an algorithm, in the algorithm's slots.
class Bound final : public Routine {
 public:
  Bound(RoutinePointer algorithm, Binding binding, bool has_frozen_weight)
      : algorithm_(std::move(algorithm)),
        binding_(binding),
        has_frozen_weight_(has_frozen_weight) {}

  [[nodiscard]] size_t scratch_bytes() const override { return algorithm_->scratch_bytes(); }

  [[nodiscard]] PackedForm packed_form() const override {
    if (!has_frozen_weight_) return {};
    PackedForm form = algorithm_->packed_form();
    form.operand = binding_.at(form.operand);
    return form;
  }

  [[nodiscard]] bool calls_out() const override { return algorithm_->calls_out(); }

  void run(void* const* data, std::byte* scratch) const override {
    algorithm_->run(bind(data).data(), scratch);
  }
  void prepack(void* const* data, std::byte* scratch, std::byte* packed) const override {
    algorithm_->prepack(bind(data).data(), scratch, packed);
  }
  [[nodiscard]] bool takes_epilogue() const override { return algorithm_->takes_epilogue(); }
  [[nodiscard]] Tile rows_on_request() const override { return algorithm_->rows_on_request(); }
  void run_rows(void* const* data, int64_t first, int64_t end,
                const Extras& extras) const override {
    algorithm_->run_rows(bind(data).data(), first, end, extras);
  }
  [[nodiscard]] bool takes_prologue(Tile result) const override {
    return algorithm_->takes_prologue(result);
  }
  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    algorithm_->run_with(bind(data).data(), scratch, extras);
  }

 private:
  [[nodiscard]] std::array<void*, 4> bind(void* const* data) const {
    std::array<void*, 4> operands{};
    for (size_t place = 0; place < operands.size(); ++place) {
      if (binding_[place] != unbound) operands[place] = data[binding_[place]];
    }
    return operands;
  }

  RoutinePointer algorithm_;
  Binding binding_;
  bool has_frozen_weight_;
};

// A convolution with a single tap is a product of [pixels, channels] matrices.
Routines::Matmul as_product(const Convolving& problem, const Geometry& geometry) {
  const int64_t m = geometry.feature_pixels();
  const Channels k = geometry.source_channels(problem.direction);
  const Channels n = geometry.target_channels(problem.direction);
  return {.a = problem.source.viewed({m, k.count}, {k.count, 1}),
          .b = problem.weight.viewed({k.count, n.count}, {k.weight_step, n.weight_step}),
          .addend = problem.bias.viewed({m, n.count}, {0, 1}),
          .out = problem.target.viewed({m, n.count}, {n.count, 1})};
}

Routines::Matmul as_product(const Correlating& problem, const Geometry& geometry) {
  const Channels m = geometry.feature_channels;
  const Channels n = geometry.image_channels;
  const int64_t k = geometry.feature_pixels();
  Routines::Matmul product{
      .a = problem.features.viewed({m.count, k}, {1, m.count}),
      .b = problem.image.viewed({k, n.count}, {n.count, 1}),
      .out = problem.grad_weight.viewed({m.count, n.count}, {m.weight_step, n.weight_step})};
  product.a.is_frozen = product.b.is_frozen = false;  // Only weights are kept packed.
  return product;
}

// The dense algorithms put the `columns` channels in the lanes of a vector, so a narrow group would
// leave most lanes idle.
bool prefers_onednn(DLDataType dtype, const Geometry& geometry, Channels columns) {
  if (geometry.work() < least_onednn_work) return false;
  const bool is_narrow =
      !geometry.is_depthwise() && 2 * columns.count <= best_kernels<MatrixKernels<float>>().lanes;
  return has_half_instructions(dtype) || (is_f32(dtype) && is_narrow);
}

template <typename T>
RoutinePointer convolve_in(const Convolving& problem, int threads) {
  const Geometry geometry = problem.geometry();
  const Direction direction = problem.direction;
  if (std::is_same_v<T, float> && suits_winograd(geometry, direction)) {
    return make_winograd_convolution(geometry, direction, threads);
  }
  return geometry.is_depthwise() ? make_depthwise_convolution<T>(geometry, direction, threads)
                                 : make_dense_convolution<T>(geometry, direction, threads);
}

template <typename T>
RoutinePointer correlate_in(const Correlating& problem, int threads) {
  const Geometry geometry = problem.geometry();
  if (std::is_same_v<T, float> && suits_winograd(geometry, Direction::ToFeatures)) {
    return make_winograd_weight_gradient(geometry, threads);
  }
  return geometry.is_depthwise() ? make_depthwise_weight_gradient<T>(geometry, threads)
                                 : make_dense_weight_gradient<T>(geometry, threads);
}

RoutinePointer choose_algorithm(const Convolving& problem, int threads) {
  const Geometry geometry = problem.geometry();
  if (geometry.is_pointwise()) return make_matmul(as_product(problem, geometry), threads);
  if (RoutinePointer routine = try_depthwise_lines(problem, threads)) return routine;
  const auto make_own = [=] {
    return make_widened(problem, threads, convolve_in<float>, convolve_in<double>);
  };
  // oneDNN takes a hundred times too long over a strided depthwise input gradient.
  const bool spreads_depthwise =
      problem.direction == Direction::ToImage && geometry.is_depthwise() &&
      std::ranges::any_of(geometry.axes, [](const Axis& axis) { return axis.stride > 1; });
  if (!spreads_depthwise &&
      prefers_onednn(problem.source.dtype, geometry, geometry.target_channels(problem.direction))) {
    if (RoutinePointer routine = try_onednn_convolution(problem, threads))
      return with_full_team(std::move(routine), make_own);
  }
  return make_own();
}

RoutinePointer choose_algorithm(const Correlating& problem, int threads) {
  const Geometry geometry = problem.geometry();
  if (geometry.is_pointwise() &&
      (geometry.image_channels.weight_step == 1 || geometry.feature_channels.weight_step == 1)) {
    return make_matmul(as_product(problem, geometry), threads);
  }
  if (RoutinePointer routine = try_depthwise_lines(problem, threads)) return routine;
  const auto make_own = [=] {
    return make_widened(problem, threads, correlate_in<float>, correlate_in<double>);
  };
  // oneDNN has a fast depthwise weight gradient only for the windows that were taken above.
  if (!geometry.is_depthwise() &&
      prefers_onednn(problem.features.dtype, geometry, geometry.feature_channels)) {
    if (RoutinePointer routine = try_onednn_weight_gradient(problem, threads))
      return with_full_team(std::move(routine), make_own);
  }
  return make_own();
}

// `problem` still has the routine's slots. Its operands get the algorithms' here, which follow the
// order in which it lists them.
template <class Problem>
RoutinePointer make_bound(Problem problem, int threads, bool has_frozen_weight) {
  Binding binding;
  binding.fill(unbound);
  size_t next = 0;
  const auto bind = [&](Operand& operand) {
    if (operand.present) binding.at(next) = static_cast<int>(operand.slot);
    operand.slot = next++;
  };
  for_each_read(problem, bind);
  for_each_written(problem, bind);
  return std::make_unique<Bound>(choose_algorithm(problem, threads), binding, has_frozen_weight);
}

}  // namespace

RoutinePointer make_convolution(const RoutineSpec& spec) {
  const auto convolution = spec.read<Routines::Convolution>();
  const Convolving problem{
      .source = convolution.input,
      .weight = convolution.weight,
      .bias = convolution.bias,
      .target = convolution.out,
      .window = convolution.window,
      .direction = convolution.window.is_transposed ? Direction::ToImage : Direction::ToFeatures};
  return make_bound(problem, spec.threads, convolution.weight.is_frozen);
}

RoutinePointer make_convolution_input_gradient(const RoutineSpec& spec) {
  const auto gradient = spec.read<Routines::ConvolutionInputGradient>();
  const Convolving problem{
      .source = gradient.grad_out,
      .weight = gradient.weight,
      .target = gradient.grad_input,
      .window = gradient.window,
      .direction = gradient.window.is_transposed ? Direction::ToFeatures : Direction::ToImage};
  return make_bound(problem, spec.threads, gradient.weight.is_frozen);
}

RoutinePointer make_convolution_weight_gradient(const RoutineSpec& spec) {
  const auto gradient = spec.read<Routines::ConvolutionWeightGradient>();
  Correlating problem{.features = gradient.grad_out,
                      .image = gradient.input,
                      .grad_weight = gradient.grad_weight,
                      .window = gradient.window};
  if (gradient.window.is_transposed) std::swap(problem.features, problem.image);
  return make_bound(problem, spec.threads, /*has_frozen_weight=*/false);
}

}  // namespace graphopt::runtime
