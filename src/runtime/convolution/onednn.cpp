#include <algorithm>
#include <array>

#include "runtime/convolution/algorithms.h"
#include "runtime/onednn/onednn.h"
#include "runtime/onednn/primitives.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

using Dims = dnnl::memory::dims;
using Layout = dnnl::memory::desc;
using Buffer = Primitives::Buffer;

constexpr dnnl::algorithm direct = dnnl::algorithm::convolution_direct;

// oneDNN 3.13 can leave results unwritten, miscompute them or overrun memory when a tap meets only
// padding, or when it divides a padded line among threads. So it gets only ordinary padding, and
// only problems with lines enough for all threads.
bool is_ordinary(const Axis& axis, int64_t padding_after) {
  const int64_t span = ((axis.taps - 1) * axis.dilation) + 1;
  const int64_t padding = std::max(axis.padding, padding_after);
  return padding == 0 || (2 * padding <= span && axis.stride < axis.taps && span <= axis.image);
}

// A geometry in oneDNN's terms.
struct Description {
  Layout image;
  Layout features;
  Layout weight;
  Layout any_weight;  // leaves the layout to the primitive
  Dims strides;
  Dims dilations;
  Dims before;
  Dims after;
  bool is_valid;

  Description(const Geometry& geometry, DLDataType dtype, int threads) {
    const int64_t lines = geometry.batch * geometry.axes[0].features * geometry.axes[1].features;
    is_valid = lines >= 2 * threads;
    Dims image_sizes{geometry.batch, geometry.groups * geometry.image_channels.count};
    Dims feature_sizes{geometry.batch, geometry.groups * geometry.feature_channels.count};
    Dims weight_sizes{geometry.feature_channels.count, geometry.image_channels.count};
    Dims weight_strides{geometry.feature_channels.weight_step, geometry.image_channels.weight_step};
    if (geometry.groups > 1) {
      weight_sizes.insert(weight_sizes.begin(), geometry.groups);
      weight_strides.insert(weight_strides.begin(), geometry.weight_group_step());
    }
    for (int64_t dim = 3 - geometry.rank; dim < 3; ++dim) {
      const Axis& axis = geometry.axes.at(dim);
      image_sizes.push_back(axis.image);
      feature_sizes.push_back(axis.features);
      weight_sizes.push_back(axis.taps);
      weight_strides.push_back(axis.weight_step);
      strides.push_back(axis.stride);
      dilations.push_back(axis.dilation - 1);
      before.push_back(axis.padding);
      const int64_t last_read = ((axis.features - 1) * axis.stride) + axis.reach(axis.taps - 1);
      after.push_back(std::max<int64_t>(last_read + 1 - axis.image, 0));
      is_valid = is_valid && is_ordinary(axis, after.back());
    }
    using enum dnnl::memory::format_tag;
    const auto channels_last = std::array{nwc, nhwc, ndhwc}.at(geometry.rank - 1);
    image = {image_sizes, onednn_type(dtype), channels_last};
    features = {feature_sizes, onednn_type(dtype), channels_last};
    weight = describe(dtype, weight_sizes, weight_strides);
    any_weight = {weight_sizes, onednn_type(dtype), any};
    is_valid = is_valid && weight && image.get_size() > 0 && features.get_size() > 0 &&
               std::ranges::count(weight_strides, 0) == 0;
  }

  [[nodiscard]] dnnl::convolution_forward::primitive_desc forward(const Layout& bias = {}) const {
    return {Primitives::engine(),
            dnnl::prop_kind::forward_training,
            direct,
            image,
            any_weight,
            bias,
            features,
            strides,
            dilations,
            before,
            after,
            Primitives::attributes(),
            /*allow_empty=*/true};
  }
};

}  // namespace

RoutinePointer try_onednn_convolution(const Convolving& problem, int threads) {
  const Description d(problem.geometry(), problem.source.dtype, threads);
  const Operand& bias_operand = problem.bias;
  if (!d.is_valid || (bias_operand.present && problem.direction == Direction::ToImage))
    return nullptr;
  const Layout bias =
      bias_operand.present ? describe(bias_operand.dtype, bias_operand.sizes, {1}) : Layout{};
  const auto forward = d.forward(bias);
  if (!forward) return nullptr;

  const auto with_weights = [&](const auto& primitive,
                                Primitives::Arguments arguments) -> RoutinePointer {
    if (!Primitives::is_optimized(primitive)) return nullptr;
    auto routine = std::make_unique<Primitives>();
    const Buffer blocked = routine->temporary(primitive.weights_desc());
    routine->append_reorder({d.weight, convolving::Weight}, blocked);
    arguments.emplace_back(DNNL_ARG_WEIGHTS, blocked);
    routine->append(primitive, std::move(arguments));
    return routine;
  };
  if (problem.direction == Direction::ToImage) {
    return with_weights(
        dnnl::convolution_backward_data::primitive_desc(
            Primitives::engine(), direct, d.image, d.any_weight, d.features, d.strides, d.dilations,
            d.before, d.after, forward, Primitives::attributes(), /*allow_empty=*/true),
        {{DNNL_ARG_DIFF_DST, {d.features, convolving::Source}},
         {DNNL_ARG_DIFF_SRC, {d.image, convolving::Target}}});
  }
  Primitives::Arguments arguments{{DNNL_ARG_SRC, {d.image, convolving::Source}},
                                  {DNNL_ARG_DST, {d.features, convolving::Target}}};
  if (bias_operand.present) arguments.emplace_back(DNNL_ARG_BIAS, Buffer{bias, convolving::Bias});
  return with_weights(forward, std::move(arguments));
}

RoutinePointer try_onednn_weight_gradient(const Correlating& problem, int threads) {
  const Description d(problem.geometry(), problem.features.dtype, threads);
  if (!d.is_valid) return nullptr;
  const auto forward = d.forward();
  if (!forward) return nullptr;
  const dnnl::convolution_backward_weights::primitive_desc gradient(
      Primitives::engine(), direct, d.image, d.any_weight, d.features, d.strides, d.dilations,
      d.before, d.after, forward, Primitives::attributes(), /*allow_empty=*/true);
  if (!Primitives::is_optimized(gradient)) return nullptr;

  auto routine = std::make_unique<Primitives>();
  const Buffer blocked = routine->temporary(gradient.diff_weights_desc());
  routine->append(gradient, {{DNNL_ARG_SRC, {d.image, correlating::Image}},
                             {DNNL_ARG_DIFF_DST, {d.features, correlating::Features}},
                             {DNNL_ARG_DIFF_WEIGHTS, blocked}});
  routine->append_reorder(blocked, {d.weight, correlating::GradWeight});
  return routine;
}

}  // namespace graphopt::runtime
