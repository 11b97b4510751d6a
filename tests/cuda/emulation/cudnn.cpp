// Plain loops, behind the checks that NVIDIA documents.
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <vector>

#include "elements.h"
#include "stream.h"

namespace {

// With three spatial dims, of which the first may have been added.
struct Dense {
  cudnnDataType_t type;
  std::array<int64_t, 5> sizes, strides;
  int rank;
  bool is_channels_last;

  [[nodiscard]] int64_t count() const { return sizes[0] * strides[0]; }
};

template <size_t kLength>
std::array<int64_t, kLength> widened(const int* values, int count, int64_t filler) {
  std::vector<int64_t> all(values, values + count);
  if (all.size() < kLength) all.insert(all.end() - 2, filler);
  std::array<int64_t, kLength> result{};
  std::ranges::copy(all, result.begin());
  return result;
}

cudnnStatus_t describe(Dense& tensor, cudnnDataType_t type, int rank, const int* sizes,
                       bool is_channels_last) {
  if (rank < 4 || rank > 5 || *std::min_element(sizes, sizes + rank) < 1)
    return CUDNN_STATUS_BAD_PARAM;
  tensor = {type, widened<5>(sizes, rank, 1), {}, rank, is_channels_last};
  int64_t stride = 1;
  for (const int dim : is_channels_last ? std::array{1, 4, 3, 2, 0} : std::array{4, 3, 2, 1, 0}) {
    tensor.strides[dim] = stride;
    stride *= tensor.sizes[dim];
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

struct cudnnContext {
  cudaStream_t stream;
};
struct cudnnTensorStruct : Dense {};
struct cudnnFilterStruct : Dense {};
struct cudnnConvolutionStruct {
  std::array<int64_t, 3> padding, stride, dilation;
  cudnnDataType_t compute_type;
  int groups = 1;
};

namespace {

enum Role : uint8_t { X, W, Y };

constexpr size_t kWorkspace = 1000;

struct Problem {
  std::array<Dense, 3> tensors;
  cudnnConvolutionStruct geometry;

  // Three dims are not channels-last here, so that the way around a missing algorithm is tested.
  [[nodiscard]] cudnnStatus_t status() const {
    const auto& [x, w, y] = tensors;
    bool fits = x.sizes[0] == y.sizes[0] && x.sizes[1] == w.sizes[1] * geometry.groups &&
                y.sizes[1] == w.sizes[0] && w.sizes[0] % geometry.groups == 0 && x.type == w.type &&
                x.type == y.type &&
                (geometry.compute_type == CUDNN_DATA_DOUBLE) == (x.type == CUDNN_DATA_DOUBLE);
    for (int d = 0; d < 3; ++d) {
      const int64_t room = x.sizes[2 + d] + (2 * geometry.padding[d]) -
                           (geometry.dilation[d] * (w.sizes[2 + d] - 1)) - 1;
      fits = fits && geometry.padding[d] >= 0 && room >= 0 &&
             y.sizes[2 + d] == 1 + (room / geometry.stride[d]);
    }
    if (!fits) return CUDNN_STATUS_BAD_PARAM;
    return w.rank == 5 && w.is_channels_last ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
  }

  // Visits each three elements that meet in y = x * w.
  template <class Visit>
  void for_each_term(const Visit& visit) const {
    const auto& [x, w, y] = tensors;
    const int64_t taps = w.sizes[2] * w.sizes[3] * w.sizes[4];
    const int64_t pixels = y.count() / y.sizes[1];
    for (int64_t pair = 0; pair < pixels * taps; ++pair) {
      int64_t pixel = pair / taps;
      int64_t tap = pair % taps;
      std::array<int64_t, 3> at{};
      bool is_inside = true;
      for (int d = 4; d >= 2; pixel /= y.sizes[d], tap /= w.sizes[d], --d) {
        const int64_t position = (pixel % y.sizes[d] * geometry.stride[d - 2]) -
                                 geometry.padding[d - 2] +
                                 (tap % w.sizes[d] * geometry.dilation[d - 2]);
        is_inside = is_inside && position >= 0 && position < x.sizes[d];
        at = {at[X] + (position * x.strides[d]), at[W] + (tap % w.sizes[d] * w.strides[d]),
              at[Y] + (pixel % y.sizes[d] * y.strides[d])};
      }
      for (int64_t out = 0; is_inside && out < w.sizes[0]; ++out) {
        const int64_t first = out / (w.sizes[0] / geometry.groups) * w.sizes[1];
        for (int64_t in = 0; in < w.sizes[1]; ++in) {
          visit({at[X] + (pixel * x.strides[0]) + ((first + in) * x.strides[1]),
                 at[W] + (out * w.strides[0]) + (in * w.strides[1]),
                 at[Y] + (pixel * y.strides[0]) + (out * y.strides[1])});
        }
      }
    }
  }
};

// Those of the first operand, the second and the result.
constexpr std::array<Role, 3> roles(cudnnConvolutionFwdAlgo_t /*kind*/) { return {X, W, Y}; }
constexpr std::array<Role, 3> roles(cudnnConvolutionBwdDataAlgo_t /*kind*/) { return {W, Y, X}; }
constexpr std::array<Role, 3> roles(cudnnConvolutionBwdFilterAlgo_t /*kind*/) { return {X, Y, W}; }

Problem problem_of(const std::array<Role, 3>& order, const std::array<Dense, 3>& given,
                   const cudnnConvolutionStruct& geometry) {
  Problem problem{{}, geometry};
  for (size_t i = 0; i < order.size(); ++i) problem.tensors[order[i]] = given[i];
  return problem;
}

template <class T>
cudnnStatus_t create(T** object) {
  *object = new T();
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t destroy(T* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

namespace emulation {

template <class First, class Second, class Result, class Algorithm>
cudnnStatus_t Direction<First, Second, Result, Algorithm>::guess(
    cudnnHandle_t /*handle*/, First first, Second second, cudnnConvolutionDescriptor_t geometry,
    Result result, int /*wanted*/, int* count, Guess<Algorithm>* guesses) {
  const cudnnStatus_t status =
      problem_of(roles(Algorithm{}), {*first, *second, *result}, *geometry).status();
  guesses[0] = {Algorithm{0}, CUDNN_STATUS_NOT_SUPPORTED, CUDNN_DEFAULT_MATH};
  guesses[1] = {Algorithm{1}, status, CUDNN_DEFAULT_MATH};
  *count = 2;
  return status == CUDNN_STATUS_BAD_PARAM ? status : CUDNN_STATUS_SUCCESS;
}

template <class First, class Second, class Result, class Algorithm>
cudnnStatus_t Direction<First, Second, Result, Algorithm>::measure(
    cudnnHandle_t /*handle*/, First first, Second second, cudnnConvolutionDescriptor_t geometry,
    Result result, Algorithm algorithm, size_t* bytes) {
  *bytes = kWorkspace;
  if (algorithm != Algorithm{1}) return CUDNN_STATUS_NOT_SUPPORTED;
  return problem_of(roles(algorithm), {*first, *second, *result}, *geometry).status();
}

template <class First, class Second, class Result, class Algorithm>
cudnnStatus_t Direction<First, Second, Result, Algorithm>::run(
    cudnnHandle_t handle, const void* alpha, First first, const void* a, Second second,
    const void* b, cudnnConvolutionDescriptor_t geometry, Algorithm algorithm, void* workspace,
    size_t workspace_bytes, const void* beta, Result result, void* out) {
  size_t needed = 0;
  if (const cudnnStatus_t status =
          measure(handle, first, second, geometry, result, algorithm, &needed))
    return status;
  if (workspace_bytes < needed || get(geometry->compute_type, alpha, 0) != 1 ||
      get(geometry->compute_type, beta, 0) != 0)
    return CUDNN_STATUS_BAD_PARAM;
  const std::array<Role, 3> order = roles(algorithm);
  const auto work = [=, problem = problem_of(order, {*first, *second, *result}, *geometry)] {
    std::fill_n(static_cast<char*>(workspace), workspace_bytes, -1);
    const int type = problem.tensors[X].type;
    std::vector<double> sums(problem.tensors[order[2]].count());
    problem.for_each_term([&](const std::array<int64_t, 3>& at) {
      sums[at[order[2]]] += get(type, a, at[order[0]]) * get(type, b, at[order[1]]);
    });
    for (int64_t at = 0; at < std::ssize(sums); ++at) put(type, out, at, sums[at]);
  };
  return enqueue(handle->stream, work) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

template struct Direction<Tensor, cudnnFilterDescriptor_t, Tensor, cudnnConvolutionFwdAlgo_t>;
template struct Direction<cudnnFilterDescriptor_t, Tensor, Tensor, cudnnConvolutionBwdDataAlgo_t>;
template struct Direction<Tensor, Tensor, cudnnFilterDescriptor_t, cudnnConvolutionBwdFilterAlgo_t>;

}  // namespace emulation

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return std::array{"success", "bad parameter", "not supported", "execution failed"}.at(status);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return create(handle); }
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* it) { return create(it); }
cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* it) { return create(it); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* it) {
  return create(it);
}
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t it) { return destroy(it); }
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t it) { return destroy(it); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t it) {
  return destroy(it);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

// Only the two fully packed layouts are taken.
cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int* sizes, const int* strides) {
  for (const bool is_channels_last : {true, false}) {
    if (const cudnnStatus_t status = describe(*tensor, type, rank, sizes, is_channels_last))
      return status;
    if (widened<5>(strides, rank, tensor->strides[2]) == tensor->strides)
      return CUDNN_STATUS_SUCCESS;
  }
  return CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank, const int* sizes) {
  return describe(*filter, type, rank, sizes, format == CUDNN_TENSOR_NHWC);
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t geometry, int dims,
                                              const int* padding, const int* stride,
                                              const int* dilation, cudnnConvolutionMode_t /*mode*/,
                                              cudnnDataType_t compute_type) {
  if (dims < 2 || dims > 3) return CUDNN_STATUS_BAD_PARAM;
  *geometry = {widened<3>(padding, dims, 0), widened<3>(stride, dims, 1),
               widened<3>(dilation, dims, 1), compute_type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t geometry, int groups) {
  geometry->groups = groups;
  return groups > 0 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t /*geometry*/,
                                          cudnnMathType_t /*math*/) {
  return CUDNN_STATUS_SUCCESS;
}
