#include "runtime/cuda/copy.h"

#include <algorithm>
#include <numeric>

#include "runtime/cuda/floats.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

using Walk = StridedCopy::Walk;

constexpr int kThreads = 256;

struct Places {
  i64 from = 0;
  i64 to = 0;
};

GRAPHOPT_DEVICE i64 own_element() { return (i64{blockIdx.x} * kThreads) + threadIdx.x; }

GRAPHOPT_DEVICE Places places_of(const Walk& walk, i64 element) {
  Places places;
#pragma unroll
  for (int dim = 0; dim < StridedCopy::kMostDims; ++dim) {
    if (dim >= walk.rank) break;
    // Dividing 64 bits takes several times as long.
    const i64 outer = walk.count <= 0xffffffff
                          ? static_cast<u32>(element) / static_cast<u32>(walk.sizes[dim])
                          : element / walk.sizes[dim];
    const i64 position = element - (outer * walk.sizes[dim]);
    places.from += position * walk.from_strides[dim];
    places.to += position * walk.to_strides[dim];
    element = outer;
  }
  return places;
}

template <class Bits>
__global__ void assign_elements(const Walk walk) {
  if (own_element() >= walk.count) return;
  const Places at = places_of(walk, own_element());
  static_cast<Bits*>(walk.to)[at.to] =
      walk.from != nullptr ? static_cast<const Bits*>(walk.from)[at.from] : Bits{};
}

template <Float kType, class T>
__global__ void add_elements(const Walk walk) {
  if (own_element() >= walk.count) return;
  const Places at = places_of(walk, own_element());
  write(kType, walk.to, at.to, read<T>(kType, walk.to, at.to) + read<T>(kType, walk.from, at.from));
}

void start(void (*kernel)(Walk), Walk walk, const void* from, void* to) {
  walk.from = from;
  walk.to = to;
  launch(kernel, ceil_div(walk.count, kThreads), kThreads, walk);
}

struct TwoWords {
  u64 first, second;
};

class Copy final : public Routine {
 public:
  explicit Copy(const Routines::Copy& copy)
      : tensors_(copy),
        copy_(copy.source.dtype, copy.source.sizes, copy.source.strides, copy.destination.strides) {
  }

  void run(void* const* data, std::byte* /*scratch*/) const override {
    copy_.assign(tensors_.source.in(data), tensors_.destination.in(data));
  }

 private:
  Routines::Copy tensors_;
  StridedCopy copy_;
};

}  // namespace

StridedCopy::StridedCopy(DLDataType dtype, const Dims& sizes, const Dims& from_strides,
                         const Dims& to_strides) {
  walk_.count = count_of(sizes);
  walk_.dtype = dtype;
  // Neighbouring threads write neighbouring elements.
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t dim) { return to_strides[dim]; });
  for (const size_t dim : order) {
    if (sizes[dim] <= 1) continue;
    if (walk_.rank == kMostDims) throw std::invalid_argument("a tensor has too many dims to copy");
    walk_.sizes[walk_.rank] = sizes[dim];
    walk_.from_strides[walk_.rank] = from_strides[dim];
    walk_.to_strides[walk_.rank++] = to_strides[dim];
  }
}

void StridedCopy::assign(const void* from, void* to) const {
  static const std::map<int, void (*)(Walk)> kernels = {{8, assign_elements<u8>},
                                                        {16, assign_elements<u16>},
                                                        {32, assign_elements<u32>},
                                                        {64, assign_elements<u64>},
                                                        {128, assign_elements<TwoWords>}};
  start(kernels.at(walk_.dtype.bits), walk_, from, to);
}

void StridedCopy::add(const void* from, void* to) const {
  static const std::map<Float, void (*)(Walk)> kernels = {
      {Float::F16, add_elements<Float::F16, f32>},
      {Float::BF16, add_elements<Float::BF16, f32>},
      {Float::F32, add_elements<Float::F32, f32>},
      {Float::F64, add_elements<Float::F64, f64>}};
  start(kernels.at(float_of(walk_.dtype)), walk_, from, to);
}

Dims dense_strides(const Dims& sizes, const std::vector<size_t>& order) {
  Dims strides(sizes.size());
  i64 stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    strides[order[place]] = stride;
    stride *= sizes[order[place]];
  }
  return strides;
}

Dims row_major_strides(const Dims& sizes) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  return dense_strides(sizes, order);
}

i64 count_of(const Dims& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), i64{1}, std::multiplies<>());
}

}  // namespace cuda

RoutinePointer make_cuda_copy(const RoutineSpec& spec) {
  return std::make_unique<cuda::Copy>(spec.read<Routines::Copy>());
}

}  // namespace graphopt::runtime
