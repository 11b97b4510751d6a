#pragma once

#include "runtime/cuda/context.h"

namespace graphopt::runtime::cuda {

using Dims = std::vector<int64_t>;

// Moves elements between two layouts, on the running call's stream.
class StridedCopy {
 public:
  static constexpr int kMostDims = 16;

  struct Walk {
    const void* from;
    void* to;
    i64 count;
    int rank;
    DLDataType dtype;
    i64 sizes[kMostDims];  // from the innermost
    i64 from_strides[kMostDims];
    i64 to_strides[kMostDims];
  };

  StridedCopy(DLDataType dtype, const Dims& sizes, const Dims& from_strides,
              const Dims& to_strides);

  // With a null source, it writes zeros.
  void assign(const void* from, void* to) const;
  // For floats.
  void add(const void* from, void* to) const;

 private:
  Walk walk_{};
};

// The strides of a dense tensor whose dims lie in `order`, from the outermost.
Dims dense_strides(const Dims& sizes, const std::vector<size_t>& order);
Dims row_major_strides(const Dims& sizes);
i64 count_of(const Dims& sizes);

}  // namespace graphopt::runtime::cuda
