// Convolutions through cuDNN, which relates three tensors, y = x * w, and computes any one from the
// other two. A transposed convolution has x and y exchanged.
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <string>

#include "runtime/cuda/copy.h"
#include "runtime/cuda/floats.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

enum Role : uint8_t { X, W, Y };
using Tensors = std::array<Operand, 3>;  // by Role

// A workspace enlarges every call's arena, so algorithms that need more are passed over.
constexpr size_t kMostWorkspace = size_t{512} << 20;

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuDNN failed: ") + cudnnGetErrorString(status));
}

// Only one thread may use it at a time.
struct Handle {
  Handle() { check(cudnnCreate(&value)); }
  cudnnHandle_t value = nullptr;
  std::mutex mutex;
};

template <class T>
using Descriptor = std::unique_ptr<T, cudnnStatus_t (*)(T*)>;

template <class T>
Descriptor<T> created(cudnnStatus_t (*create)(T**), cudnnStatus_t (*destroy)(T*)) {
  T* descriptor = nullptr;
  check(create(&descriptor));
  return {descriptor, destroy};
}

std::vector<int> narrowed(const Dims& values) {
  if (std::ranges::any_of(values, [](i64 value) { return value > INT32_MAX; }))
    throw std::length_error("a convolution is too large for cuDNN");
  return {values.begin(), values.end()};
}

cudnnDataType_t data_type(Float type) {
  return std::array{CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT,
                    CUDNN_DATA_DOUBLE}[static_cast<size_t>(type)];
}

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

// A tensor in the layout and with the padding that cuDNN gets: itself, or a copy in scratch memory.
class Staged {
 public:
  Staged(const Operand& real, const Dims& staged_sizes, const Dims& margins, bool is_channels_last,
         Scratch& scratch)
      : sizes(staged_sizes), is_padded_(staged_sizes != real.sizes) {
    std::vector<size_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    if (is_channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    strides = dense_strides(sizes, order);
    Dims shared = sizes;
    bool differs = false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      shared[dim] = std::clamp<i64>(sizes[dim] - margins[dim], 0, real.sizes[dim]);
      margin_bytes_ += margins[dim] * strides[dim] * real.dtype.bits / 8;
      differs = differs || (sizes[dim] > 1 && strides[dim] != real.strides[dim]);
    }
    is_padded_ = is_padded_ || margin_bytes_ > 0;
    if (!differs && !is_padded_) return;
    copies_ = {{real.dtype, shared, real.strides, strides},
               {real.dtype, shared, strides, real.strides},
               {real.dtype, sizes, strides, strides},
               {real.dtype, real.sizes, real.strides, real.strides}};
    is_cropped_ = shared != real.sizes;
    offset_ = scratch.reserve(count_of(sizes) * real.dtype.bits / 8);
  }

  Dims sizes, strides;

  void* address(void* real, std::byte* scratch) const {
    return copies_ ? Scratch::at(scratch, offset_) : real;
  }
  void bring_in(const void* real, std::byte* scratch) const {
    if (!copies_) return;
    if (is_padded_) copies_->all_staged.assign(nullptr, Scratch::at(scratch, offset_));
    copies_->in.assign(real, Scratch::at(scratch, offset_ + margin_bytes_));
  }
  void take_out(void* real, std::byte* scratch) const {
    if (!copies_) return;
    if (is_cropped_) copies_->all_real.assign(nullptr, real);
    copies_->out.assign(Scratch::at(scratch, offset_ + margin_bytes_), real);
  }

 private:
  struct Copies {
    StridedCopy in, out, all_staged, all_real;
  };

  bool is_padded_;
  bool is_cropped_ = false;
  size_t offset_ = 0;
  size_t margin_bytes_ = 0;
  std::optional<Copies> copies_;
};

class Convolution final : public Routine {
 public:
  Convolution(const Tensors& tensors, Role result, const Operand& bias,
              const Routines::Window& window, DLDevice device)
      : tensors_(tensors),
        result_(result),
        bias_(bias),
        handle_(per_gpu<Handle>(device.device_id)),
        type_(float_of(tensors[result].dtype)),
        whole_result_(broadcast_into(tensors[result], bias)) {
    const Problem problem(tensors, window);
    if (std::ranges::any_of(problem.tensors, [](auto& t) { return count_of(t.sizes) == 0; }))
      return;
    describe(problem, static_cast<int>(window.groups));
    if (type_ == Float::F32 && !window.allows_tf32) math_ = CUDNN_FMA_MATH;
    if (type_ < Float::F32) math_ = CUDNN_TENSOR_OP_MATH;
    const std::scoped_lock lock(handle_.mutex);
    // Not every problem has a channels-last algorithm, and those for doubles are best avoided.
    if (!(type_ != Float::F64 && try_layout(problem, true)) && !try_layout(problem, false))
      throw std::runtime_error("cuDNN has no algorithm for this convolution");
    workspace_ = scratch_.reserve(workspace_bytes_);
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    void* result = tensors_[result_].in(data);
    if (staged_.empty()) return whole_result_.assign(bias_.in(data), result);
    std::array<void*, 3> addresses{};
    for (const Role role : {X, W, Y}) {
      addresses[role] = staged_[role].address(tensors_[role].in(data), scratch);
      if (role != result_) staged_[role].bring_in(tensors_[role].in(data), scratch);
    }
    compute(addresses, Scratch::at(scratch, workspace_));
    staged_[result_].take_out(result, scratch);
    if (bias_.present) whole_result_.add(bias_.in(data), result);
  }

 private:
  static StridedCopy broadcast_into(const Operand& result, const Operand& bias) {
    Dims strides(result.sizes.size());
    strides[1] = bias.present ? 1 : 0;
    return {result.dtype, result.sizes, strides, result.strides};
  }

  void describe(const Problem& problem, int groups) {
    check(cudnnSetConvolutionNdDescriptor(
        geometry_.get(), static_cast<int>(problem.stride.size()), narrowed(problem.padding).data(),
        narrowed(problem.stride).data(), narrowed(problem.dilation).data(), CUDNN_CROSS_CORRELATION,
        type_ == Float::F64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT));
    check(cudnnSetConvolutionGroupCount(geometry_.get(), groups));
  }

  bool try_layout(const Problem& problem, bool is_channels_last) {
    const auto rank = static_cast<int>(problem.margins.size());
    scratch_ = {};
    staged_.clear();
    for (const Role role : {X, W, Y}) {
      const Operand& real = problem.tensors[role];
      const Staged& staged = staged_.emplace_back(
          real, role == X ? problem.padded_sizes : real.sizes,
          role == X ? problem.margins : Dims(rank), is_channels_last, scratch_);
      const std::vector<int> sizes = narrowed(staged.sizes);
      narrowed({count_of(staged.sizes)});
      check(role == W
                ? cudnnSetFilterNdDescriptor(
                      w_.get(), data_type(type_),
                      is_channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW, rank, sizes.data())
                : cudnnSetTensorNdDescriptor((role == X ? x_ : y_).get(), data_type(type_), rank,
                                             sizes.data(), narrowed(staged.strides).data()));
    }
    if (result_ == Y) {
      return choose(cudnnGetConvolutionForwardAlgorithm_v7, cudnnGetConvolutionForwardWorkspaceSize,
                    x_.get(), w_.get(), y_.get());
    }
    if (result_ == X) {
      return choose(cudnnGetConvolutionBackwardDataAlgorithm_v7,
                    cudnnGetConvolutionBackwardDataWorkspaceSize, w_.get(), y_.get(), x_.get());
    }
    return choose(cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                  cudnnGetConvolutionBackwardFilterWorkspaceSize, x_.get(), y_.get(), w_.get());
  }

  // Takes the best of cuDNN's guesses that keeps to the precision and to the workspace's limit.
  template <class First, class Second, class Result, class Guess, class Measure>
  bool choose(cudnnStatus_t (*guess)(cudnnHandle_t, First, Second, cudnnConvolutionDescriptor_t,
                                     Result, int, int*, Guess*),
              Measure measure, First first, Second second, Result result) {
    constexpr int kMostGuesses = 16;  // cuDNN has at most 8 algorithms, in two math modes.
    std::array<Guess, kMostGuesses> guesses{};
    int count = 0;
    check(cudnnSetConvolutionMathType(geometry_.get(), math_));
    if (guess(handle_.value, first, second, geometry_.get(), result, kMostGuesses, &count,
              guesses.data()) != CUDNN_STATUS_SUCCESS)
      return false;
    for (int i = 0; i < count; ++i) {
      if (guesses[i].status != CUDNN_STATUS_SUCCESS) continue;
      const bool is_exact = math_ == CUDNN_FMA_MATH;
      check(cudnnSetConvolutionMathType(geometry_.get(), is_exact ? math_ : guesses[i].mathType));
      algorithm_ = guesses[i].algo;
      if (measure(handle_.value, first, second, geometry_.get(), result, guesses[i].algo,
                  &workspace_bytes_) == CUDNN_STATUS_SUCCESS &&
          workspace_bytes_ <= kMostWorkspace)
        return true;
    }
    return false;
  }

  void compute(const std::array<void*, 3>& at, void* workspace) const {
    const void* one = factor(type_, true);
    const void* zero = factor(type_, false);
    const std::scoped_lock lock(handle_.mutex);
    check(cudnnSetStream(handle_.value, stream()));
    if (result_ == Y) {
      check(cudnnConvolutionForward(handle_.value, one, x_.get(), at[X], w_.get(), at[W],
                                    geometry_.get(),
                                    static_cast<cudnnConvolutionFwdAlgo_t>(algorithm_), workspace,
                                    workspace_bytes_, zero, y_.get(), at[Y]));
    } else if (result_ == X) {
      check(cudnnConvolutionBackwardData(handle_.value, one, w_.get(), at[W], y_.get(), at[Y],
                                         geometry_.get(),
                                         static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm_),
                                         workspace, workspace_bytes_, zero, x_.get(), at[X]));
    } else {
      check(cudnnConvolutionBackwardFilter(handle_.value, one, x_.get(), at[X], y_.get(), at[Y],
                                           geometry_.get(),
                                           static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm_),
                                           workspace, workspace_bytes_, zero, w_.get(), at[W]));
    }
  }

  Tensors tensors_;
  Role result_;
  Operand bias_;
  Handle& handle_;
  Float type_;
  StridedCopy whole_result_;
  Descriptor<cudnnTensorStruct> x_ =
      created(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  Descriptor<cudnnTensorStruct> y_ =
      created(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  Descriptor<cudnnFilterStruct> w_ =
      created(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  Descriptor<cudnnConvolutionStruct> geometry_ =
      created(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  cudnnMathType_t math_ = CUDNN_DEFAULT_MATH;
  Scratch scratch_;
  std::vector<Staged> staged_;  // none if a tensor is empty
  int algorithm_ = 0;
  size_t workspace_bytes_ = 0;
  size_t workspace_ = 0;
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
