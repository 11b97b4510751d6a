// The packed form of a frozen right factor. Products of any number of rows read the same one.
#pragma once

#include "runtime/matmul/problem.h"

namespace graphopt::runtime {

// The panels hold words of T, each with as many elements of `element_bytes` as fit.
template <typename T>
class KeptPanels {
 public:
  KeptPanels(const Problem& problem, int64_t element_bytes)
      : b_(problem.b),
        depth_(problem.sizes.depth),
        columns_(problem.sizes.columns),
        element_bytes_(element_bytes),
        words_(ceil_div(depth_ * element_bytes, int64_t{sizeof(T)})) {}

  [[nodiscard]] PackedForm form() const {
    return {sizeof(T) * packed_size(kernels_, words_, columns_),
            b_.slot,
            "panels",
            {b_.dtype.code, b_.dtype.bits, element_bytes_, depth_, columns_, b_.row_stride,
             b_.column_stride}};
  }

  // Elements of T.
  void pack(void* const* data, int threads, std::byte* packed) const {
    for_each_part(threads, packed, [&](Interval columns, int64_t width, T* memory) {
      pack_panels(kernels_, b_.matrix<const T>(data, 0).from(0, columns.begin), depth_,
                  columns.size(), width, memory);
    });
  }

  void pack_as(Element element, void* const* data, int threads, std::byte* packed) const {
    for_each_part(threads, packed, [&](Interval columns, int64_t width, T* memory) {
      WordPacker().pack_right(b_.any(data, 0).from(0, columns.begin), element, depth_,
                              columns.size(), width, width * words_, memory);
    });
  }

 private:
  template <class Pack>
  void for_each_part(int threads, std::byte* packed, const Pack& pack) const {
    const int64_t width = packed_width(kernels_, columns_);
    for_each_task(threads, threads, [&](int64_t part, int) {
      const Interval columns = share(columns_, part, threads, width);
      if (!columns.empty())
        pack(columns, width, reinterpret_cast<T*>(packed) + (columns.begin * words_));
    });
  }

  MatrixKernels<T> kernels_ = best_kernels<MatrixKernels<T>>();
  Layout b_;
  int64_t depth_, columns_, element_bytes_, words_;
};

}  // namespace graphopt::runtime
