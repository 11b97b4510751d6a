// Stands in for the convolutions of src/runtime/cuda/cudnn_graphs.cpp.
#include <array>
#include <vector>

#include "cudnn_graph.h"

namespace graphopt::runtime::cuda {
namespace {

using enum CudnnConvolution::Role;

// With three spatial dims, of which the first may have been added.
template <size_t kLength>
std::array<int64_t, kLength> widened(std::vector<int64_t> values, int64_t filler) {
  if (values.size() < kLength) values.insert(values.end() - 2, filler);
  std::array<int64_t, kLength> result{};
  std::ranges::copy(values, result.begin());
  return result;
}

struct Dense {
  std::array<int64_t, 5> sizes, strides;

  explicit Dense(const CudnnTensor& tensor)
      : sizes(widened<5>(tensor.sizes, 1)), strides(widened<5>(tensor.strides, 0)) {}
  [[nodiscard]] int64_t count() const { return sizes[0] * strides[0]; }
};

struct Geometry {
  std::array<int64_t, 3> padding, stride, dilation;
  int64_t groups;
};

struct Problem {
  std::array<Dense, 3> tensors;
  Geometry geometry;

  [[nodiscard]] bool is_consistent() const {
    const auto& [x, w, y] = tensors;
    bool fits = x.sizes[0] == y.sizes[0] && x.sizes[1] == w.sizes[1] * geometry.groups &&
                y.sizes[1] == w.sizes[0] && w.sizes[0] % geometry.groups == 0;
    for (int d = 0; d < 3; ++d) {
      const int64_t room = x.sizes[2 + d] + (2 * geometry.padding[d]) -
                           (geometry.dilation[d] * (w.sizes[2 + d] - 1)) - 1;
      fits = fits && geometry.padding[d] >= 0 && room >= 0 &&
             y.sizes[2 + d] == 1 + (room / geometry.stride[d]);
    }
    return fits;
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

}  // namespace

std::shared_ptr<const CudnnGraph> cudnn_graph(const CudnnConvolution& problem, int /*gpu*/) {
  const auto& [x, w, y] = problem.tensors;
  const Problem loops{{Dense(x), Dense(w), Dense(y)},
                      {widened<3>(problem.padding, 0), widened<3>(problem.stride, 1),
                       widened<3>(problem.dilation, 1), x.sizes[1] / w.sizes[1]}};
  if (!loops.is_consistent()) throw std::invalid_argument("cuDNN failed: bad parameter");
  // Three dims are not channels-last here, so that the way around a missing engine is tested.
  if (w.sizes.size() == 5 && x.strides[1] == 1 && x.strides[4] > 1) return nullptr;
  const int64_t limit = emulation::number("most elements in a convolution");
  if (std::max(loops.tensors[X].count(), loops.tensors[Y].count()) >
      (limit > 0 ? limit : INT32_MAX))
    return nullptr;
  return std::make_shared<emulation::LoopGraph>([=](const emulation::Addresses& data) {
    if (!problem.is_deterministic) ++emulation::number("varying convolutions");
    const auto type = static_cast<int>(problem.type);
    const int first = (problem.result + 1) % 3;
    const int second = (problem.result + 2) % 3;
    std::vector<double> sums(loops.tensors[problem.result].count());
    loops.for_each_term([&](const std::array<int64_t, 3>& at) {
      sums[at[problem.result]] += emulation::get(type, data[first], at[first]) *
                                  emulation::get(type, data[second], at[second]);
    });
    for (int64_t at = 0; at < std::ssize(sums); ++at)
      emulation::put(type, data[problem.result], at, sums[at]);
  });
}

}  // namespace graphopt::runtime::cuda
