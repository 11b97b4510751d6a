#include "runtime/strided.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace graphopt::runtime {
namespace {

struct Axis {
  int64_t size;
  int64_t from_step, to_step;  // in bytes
};

template <size_t Bytes>
void copy_line(const Axis& axis, const char* from, char* to) {
  for (int64_t i = 0; i < axis.size; ++i)
    std::memcpy(to + (i * axis.to_step), from + (i * axis.from_step), Bytes);
}

// `bytes` are contiguous at each position along the axes.
void copy_along(std::span<const Axis> axes, int64_t bytes, const char* from, char* to) {
  if (axes.empty()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const Axis& axis = axes.front();
  if (axes.size() == 1 && bytes == 4) return copy_line<4>(axis, from, to);
  for (int64_t i = 0; i < axis.size; ++i)
    copy_along(axes.subspan(1), bytes, from + (i * axis.from_step), to + (i * axis.to_step));
}

}  // namespace

int64_t stride_of(const DLTensor& tensor, int dim) {
  if (tensor.strides != nullptr) return tensor.strides[dim];
  int64_t stride = 1;
  for (int inner = dim + 1; inner < tensor.ndim; ++inner) stride *= tensor.shape[inner];
  return stride;
}

std::vector<int64_t> strides_of(const DLTensor& tensor) {
  std::vector<int64_t> strides(tensor.ndim);
  for (int dim = 0; dim < tensor.ndim; ++dim) strides[dim] = stride_of(tensor, dim);
  return strides;
}

size_t span_bytes(const DLTensor& tensor) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    if (tensor.shape[dim] == 0) return 0;
    last += (tensor.shape[dim] - 1) * stride_of(tensor, dim);
  }
  return (last + 1) * tensor.dtype.bits / 8;
}

bool may_overlap_itself(std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1) dims.emplace_back(strides[dim], sizes[dim]);
  }
  std::ranges::sort(dims);
  int64_t last = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= last) return true;
    last += stride * (size - 1);
  }
  return false;
}

bool have_same_layout(const DLTensor& a, const DLTensor& b) {
  for (int dim = 0; dim < a.ndim; ++dim) {
    if (a.shape[dim] > 1 && stride_of(a, dim) != stride_of(b, dim)) return false;
  }
  return true;
}

void copy_elements(const DLTensor& from, const DLTensor& to) {
  const int64_t width = from.dtype.bits / 8;
  std::vector<Axis> axes;
  for (int dim = 0; dim < from.ndim; ++dim) {
    if (from.shape[dim] == 0) return;
    if (from.shape[dim] > 1)
      axes.push_back({from.shape[dim], stride_of(from, dim) * width, stride_of(to, dim) * width});
  }
  std::ranges::sort(axes, std::greater(), &Axis::to_step);
  int64_t bytes = width;
  for (; !axes.empty() && axes.back().from_step == bytes && axes.back().to_step == bytes;
       axes.pop_back())
    bytes *= axes.back().size;
  copy_along(axes, bytes, first_element(from), first_element(to));
}

}  // namespace graphopt::runtime
