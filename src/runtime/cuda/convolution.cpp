// Convolutions through cuDNN. A transposed one has the roles of x and y exchanged.
#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/cuda/floats.h"
#include "runtime/cuda/staging.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

using Role = CudnnConvolution::Role;
constexpr Role X = Role::X;
constexpr Role W = Role::W;
constexpr Role Y = Role::Y;
using Tensors = std::array<Operand, 3>;  // by Role

// Most of cuDNN's engines, and all of its fast ones, count elements in 32 bits.
constexpr i64 kMostElements = INT32_MAX;

// With at least two spatial dims, and the same padding on both sides, as cuDNN needs.
struct Problem {
  Tensors tensors;
  Dims stride, dilation, padding;
  Dims padded_sizes;  // of the x that cuDNN gets
  Dims margins;       // by dim: where in that the real x starts

  Problem(Tensors given, const Routines::Window& window) : tensors(std::move(given)) {
    const size_t dims = window.stride.size();
    const auto list = [&](Dims values, i64 for_added_dim) {
      if (dims == 1) values.insert(values.begin(), for_added_dim);
      return values;
    };
    stride = list(window.stride, 1);
    dilation = list(window.dilation, 1);
    padding = list(window.padding_before, 0);
    for (Operand& tensor : tensors) {
      if (dims > 1) break;
      tensor.sizes.insert(tensor.sizes.begin() + 2, 1);
      tensor.strides.insert(tensor.strides.begin() + 2, 0);
    }
    padded_sizes = tensors[X].sizes;
    margins.resize(padded_sizes.size());
    for (size_t d = 0; d < stride.size(); ++d) {
      const i64 reach = (dilation[d] * (tensors[W].sizes[2 + d] - 1)) + 1;
      const i64 needed = ((tensors[Y].sizes[2 + d] - 1) * stride[d]) + reach;
      const i64 spare = padded_sizes[2 + d] + (2 * padding[d]) - needed;
      if (spare >= 0 && spare < stride[d]) continue;
      padded_sizes[2 + d] = needed;
      std::swap(margins[2 + d], padding[d]);
    }
  }
};

// The convolution of some of the batch's samples, by one of cuDNN's engines.
class Engine {
 public:
  // `is_found` tells whether cuDNN has one.
  Engine(const Problem& problem, CudnnConvolution asked, i64 samples, bool is_channels_last,
         int gpu)
      : result_(asked.result) {
    std::vector<size_t> order(problem.margins.size());
    std::iota(order.begin(), order.end(), 0);
    if (is_channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    for (const Role role : {X, W, Y}) {
      Operand real = problem.tensors[role];
      Dims sizes = role == X ? problem.padded_sizes : real.sizes;
      if (role != W && samples < sizes[0]) {
        sizes[0] = real.sizes[0] = samples;
        real.is_aligned =
            real.is_aligned && real.strides[0] * real.dtype.bits / 8 % kWideAlignment == 0;
      }
      asked.tensors[role] = {sizes, dense_strides(sizes, order)};
      staged_.emplace_back(real, asked.tensors[role], role == X ? problem.margins : Dims(),
                           scratch_);
    }
    graph_ = cudnn_graph(asked, gpu);
    if (graph_) workspace_ = scratch_.reserve(graph_->workspace_bytes());
  }

  [[nodiscard]] bool is_found() const { return graph_ != nullptr; }
  [[nodiscard]] size_t scratch_bytes() const { return scratch_.bytes(); }

  void run(const std::array<void*, 3>& real, std::byte* scratch) const {
    std::array<void*, 3> addresses{};
    for (const Role role : {X, W, Y}) {
      addresses[role] = staged_[role].address(real[role], scratch);
      if (role != result_) staged_[role].bring_in(real[role], scratch);
    }
    graph_->run(addresses, Scratch::at(scratch, workspace_), stream());
    staged_[result_].take_out(real[result_], scratch);
  }

 private:
  Role result_;
  Scratch scratch_;
  std::vector<Staged> staged_;
  std::shared_ptr<const CudnnGraph> graph_;
  size_t workspace_ = 0;
};

// A batch that is too large for cuDNN is cut into equal pieces, and a smaller last one.
class Convolution final : public Routine {
 public:
  Convolution(const Tensors& tensors, Role result, const Operand& bias,
              const Routines::Window& window, DLDevice device)
      : tensors_(tensors),
        result_(result),
        bias_(bias),
        whole_result_(broadcast_into(tensors[result], bias)),
        weight_gradient_(tensors[W].dtype, tensors[W].sizes, tensors[W].strides,
                         tensors[W].strides) {
    const Problem problem(tensors, window);
    if (std::ranges::any_of(problem.tensors, [](auto& t) { return count_of(t.sizes) == 0; }))
      return;
    const CudnnConvolution asked{float_of(tensors[result].dtype),
                                 result,
                                 {},
                                 problem.stride,
                                 problem.dilation,
                                 problem.padding,
                                 window.allows_tf32,
                                 window.is_deterministic};
    const i64 largest = std::max(count_of(problem.padded_sizes), count_of(tensors[Y].sizes));
    const i64 most = std::max<i64>(kMostElements / (largest / batch()), 1);
    samples_ = ceil_div(batch(), ceil_div(batch(), most));
    while (!find_engines(problem, asked, device.device_id)) {
      if (samples_ == 1) throw std::runtime_error("cuDNN has no engine for this convolution");
      samples_ = ceil_div(samples_, 2);
    }
    if (result == W && samples_ < batch())
      piece_gradient_ = scratch_.reserve(count_of(tensors[W].sizes) * tensors[W].dtype.bits / 8);
    for_engines_ = scratch_.reserve(
        std::max(engines_.front().scratch_bytes(), engines_.back().scratch_bytes()));
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    void* result = tensors_[result_].in(data);
    if (engines_.empty()) return whole_result_.assign(bias_.in(data), result);
    for (i64 first = 0; first < batch(); first += samples_) {
      const auto piece_of = [&](const Operand& tensor) -> void* {
        return tensor.in<char>(data) + (first * tensor.strides[0] * tensor.dtype.bits / 8);
      };
      const bool adds = result_ == W && first > 0;
      void* weight = adds ? Scratch::at(scratch, piece_gradient_) : tensors_[W].in(data);
      const Engine& engine = first + samples_ <= batch() ? engines_.front() : engines_.back();
      engine.run({piece_of(tensors_[X]), weight, piece_of(tensors_[Y])},
                 static_cast<std::byte*>(Scratch::at(scratch, for_engines_)));
      if (adds) weight_gradient_.add(weight, result);
    }
    if (bias_.present) whole_result_.add(bias_.in(data), result);
  }

 private:
  static StridedCopy broadcast_into(const Operand& result, const Operand& bias) {
    Dims strides(result.sizes.size());
    strides[1] = bias.present ? 1 : 0;
    return {result.dtype, result.sizes, strides, result.strides};
  }

  [[nodiscard]] i64 batch() const { return tensors_[X].sizes[0]; }

  bool find_engines(const Problem& problem, const CudnnConvolution& asked, int gpu) {
    const auto find = [&](i64 samples) {
      // Not every problem has a channels-last engine, and those for doubles are best avoided.
      for (const bool is_channels_last : {asked.type != Float::F64, false}) {
        if (Engine engine(problem, asked, samples, is_channels_last, gpu); engine.is_found()) {
          engines_.push_back(std::move(engine));
          return true;
        }
      }
      return false;
    };
    engines_.clear();
    return find(samples_) && (batch() % samples_ == 0 || find(batch() % samples_));
  }

  Tensors tensors_;
  Role result_;
  Operand bias_;
  StridedCopy whole_result_, weight_gradient_;
  i64 samples_ = 0;              // in a piece
  std::vector<Engine> engines_;  // for a whole piece, and for the last; none if a tensor is empty
  Scratch scratch_;
  size_t piece_gradient_ = 0;
  size_t for_engines_ = 0;
};

// `tensors` and `result` have the roles that they would have if the convolution were not
// transposed.
RoutinePointer make(Tensors tensors, Role result, const Operand& bias,
                    const Routines::Window& window, DLDevice device) {
  if (window.is_transposed) {
    std::swap(tensors[X], tensors[Y]);
    if (result != W) result = result == X ? Y : X;
  }
  return std::make_unique<Convolution>(tensors, result, bias, window, device);
}

}  // namespace
}  // namespace cuda

RoutinePointer make_cuda_convolution(const RoutineSpec& spec) {
  const auto convolution = spec.read<Routines::Convolution>();
  return cuda::make({convolution.input, convolution.weight, convolution.out}, cuda::Y,
                    convolution.bias, convolution.window, spec.device);
}

RoutinePointer make_cuda_convolution_input_gradient(const RoutineSpec& spec) {
  const auto gradient = spec.read<Routines::ConvolutionInputGradient>();
  return cuda::make({gradient.grad_input, gradient.weight, gradient.grad_out}, cuda::X, {},
                    gradient.window, spec.device);
}

RoutinePointer make_cuda_convolution_weight_gradient(const RoutineSpec& spec) {
  const auto gradient = spec.read<Routines::ConvolutionWeightGradient>();
  return cuda::make({gradient.input, gradient.grad_weight, gradient.grad_out}, cuda::W, {},
                    gradient.window, spec.device);
}

}  // namespace graphopt::runtime
