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

// Which of a routine's operands an algorithm takes in each place.
using Binding = std::array<int, 4>;
constexpr int unbound = -1;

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

  void run(void* const* data, std::byte* scratch) const override {
    algorithm_->run(bind(data).data(), scratch);
  }
  void prepack(void* const* data, std::byte* scratch, std::byte* packed) const override {
    algorithm_->prepack(bind(data).data(), scratch, packed);
  }
  void run_packed(void* const* data, std::byte* scratch, const std::byte* packed) const override {
    algorithm_->run_packed(bind(data).data(), scratch, packed);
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

bool is_transposed(const RoutineSpec& spec) { return spec.integers.at(1) != 0; }

// The operands are in the order of `convolving`.
RoutineSpec as_product(const RoutineSpec& spec, const Geometry& geometry, Direction direction) {
  const int64_t m = geometry.feature_pixels();
  const Channels k = geometry.source_channels(direction);
  const Channels n = geometry.target_channels(direction);
  const auto matrix = [&](size_t index, std::vector<int64_t> sizes, std::vector<int64_t> strides) {
    const Operand& operand = spec.operands[index];
    return Operand{operand.present, operand.dtype, std::move(sizes), std::move(strides),
                   operand.is_frozen};
  };
  return {
      .operands = {matrix(convolving::Source, {m, k.count}, {k.count, 1}),
                   matrix(convolving::Weight, {k.count, n.count}, {k.weight_step, n.weight_step}),
                   matrix(convolving::Bias, {m, n.count}, {0, 1}),
                   matrix(convolving::Target, {m, n.count}, {n.count, 1})},
      .threads = spec.threads};
}

// The operands are in the order of `correlating`.
RoutineSpec gradient_as_product(const RoutineSpec& spec, const Geometry& geometry) {
  const Channels m = geometry.feature_channels;
  const Channels n = geometry.image_channels;
  const int64_t k = geometry.feature_pixels();
  const DLDataType dtype = spec.operands[correlating::Features].dtype;
  return {.operands = {{true, dtype, {m.count, k}, {1, m.count}},
                       {true, dtype, {k, n.count}, {n.count, 1}},
                       {},
                       {true, dtype, {m.count, n.count}, {m.weight_step, n.weight_step}}},
          .threads = spec.threads};
}

Geometry convolving_geometry(const RoutineSpec& spec, Direction direction) {
  const Operand& source = spec.operands[convolving::Source];
  const Operand& weight = spec.operands[convolving::Weight];
  const Operand& target = spec.operands[convolving::Target];
  return direction == Direction::ToFeatures ? Geometry(spec, source, weight, target)
                                            : Geometry(spec, target, weight, source);
}

Geometry correlating_geometry(const RoutineSpec& spec) {
  return {spec, spec.operands[correlating::Image], spec.operands[correlating::GradWeight],
          spec.operands[correlating::Features]};
}

// The dense algorithms put the `columns` channels in the lanes of a vector, so a narrow group would
// leave most lanes idle.
bool prefers_onednn(const RoutineSpec& spec, const Geometry& geometry, Channels columns) {
  if (geometry.work() < least_onednn_work) return false;
  const DLDataType dtype = spec.operands[0].dtype;
  const bool is_narrow =
      !geometry.is_depthwise() && 2 * columns.count <= best_kernels<MatrixKernels<float>>().lanes;
  return has_half_instructions(dtype) || (is_f32(dtype) && is_narrow);
}

template <typename T, Direction Towards>
RoutinePointer convolve_in(const RoutineSpec& spec) {
  const Geometry geometry = convolving_geometry(spec, Towards);
  if (std::is_same_v<T, float> && suits_winograd(geometry, Towards)) {
    return make_winograd_convolution(geometry, Towards, spec.threads);
  }
  return geometry.is_depthwise() ? make_depthwise_convolution<T>(geometry, Towards, spec.threads)
                                 : make_dense_convolution<T>(geometry, Towards, spec.threads);
}

template <typename T>
RoutinePointer correlate_in(const RoutineSpec& spec) {
  const Geometry geometry = correlating_geometry(spec);
  if (std::is_same_v<T, float> && suits_winograd(geometry, Direction::ToFeatures)) {
    return make_winograd_weight_gradient(geometry, spec.threads);
  }
  return geometry.is_depthwise() ? make_depthwise_weight_gradient<T>(geometry, spec.threads)
                                 : make_dense_weight_gradient<T>(geometry, spec.threads);
}

template <Direction Towards>
RoutinePointer convolve(const RoutineSpec& spec) {
  const Geometry geometry = convolving_geometry(spec, Towards);
  if (geometry.is_pointwise()) return make_matmul(as_product(spec, geometry, Towards));
  const MakeRoutine make_own = [](const RoutineSpec& own) {
    return make_widened(own, 1, convolve_in<float, Towards>, convolve_in<double, Towards>);
  };
  // oneDNN takes a hundred times too long over these.
  const bool spreads_depthwise =
      Towards == Direction::ToImage && geometry.is_depthwise() &&
      std::ranges::any_of(geometry.axes, [](const Axis& axis) { return axis.stride > 1; });
  if (!spreads_depthwise && prefers_onednn(spec, geometry, geometry.target_channels(Towards))) {
    if (RoutinePointer routine = try_onednn_convolution(spec, geometry, Towards)) {
      return with_full_team(std::move(routine), spec, make_own);
    }
  }
  return make_own(spec);
}

RoutinePointer correlate(const RoutineSpec& spec) {
  const Geometry geometry = correlating_geometry(spec);
  if (geometry.is_pointwise() &&
      (geometry.image_channels.weight_step == 1 || geometry.feature_channels.weight_step == 1)) {
    return make_matmul(gradient_as_product(spec, geometry));
  }
  const MakeRoutine make_own = [](const RoutineSpec& own) {
    return make_widened(own, 1, correlate_in<float>, correlate_in<double>);
  };
  if (prefers_onednn(spec, geometry, geometry.feature_channels)) {
    if (RoutinePointer routine = try_onednn_weight_gradient(spec, geometry)) {
      return with_full_team(std::move(routine), spec, make_own);
    }
  }
  return make_own(spec);
}

RoutinePointer make_bound(const RoutineSpec& spec, Binding binding, MakeRoutine make) {
  RoutineSpec bound = spec;
  bound.operands.clear();
  for (const int index : binding) {
    bound.operands.push_back(index == unbound ? Operand{} : spec.operands.at(index));
  }
  return std::make_unique<Bound>(make(bound), binding,
                                 bound.operands[convolving::Weight].is_frozen);
}

}  // namespace

RoutinePointer make_convolution(const RoutineSpec& spec) {
  return make_bound(
      spec, {0, 1, spec.operands.at(2).present ? 2 : unbound, 3},
      is_transposed(spec) ? convolve<Direction::ToImage> : convolve<Direction::ToFeatures>);
}

RoutinePointer make_convolution_input_gradient(const RoutineSpec& spec) {
  return make_bound(
      spec, {0, 1, unbound, 2},
      is_transposed(spec) ? convolve<Direction::ToFeatures> : convolve<Direction::ToImage>);
}

RoutinePointer make_convolution_weight_gradient(const RoutineSpec& spec) {
  return make_bound(
      spec, is_transposed(spec) ? Binding{1, 0, unbound, 2} : Binding{0, 1, unbound, 2}, correlate);
}

}  // namespace graphopt::runtime
