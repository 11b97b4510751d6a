#pragma once

#include "runtime/routine.h"
#include "runtime/work.h"

namespace graphopt::runtime {

// A generated kernel that is pointwise in the result of the routine before it. That routine calls
// it on each finished tile, while the tile is in cache, in the place of the kernel's own step.
class Epilogue {
 public:
  Epilogue(const Routine& kernel, void* const* data) : kernel_(kernel), data_(data) {}

  // Rows count through the batch, or through a convolution's pixels.
  void operator()(Interval rows, Interval columns) const {
    kernel_.run_tile(data_, {rows.begin, rows.end, columns.begin, columns.end});
  }

  // For the pixels at these offsets in a tensor with so many `channels`.
  void at_pixels(const int64_t* offsets, int64_t count, int64_t channels, Interval columns) const {
    for (int64_t first = 0, end = 1; first < count; first = end++) {
      while (end < count && offsets[end] == offsets[end - 1] + channels) ++end;
      const int64_t pixel = offsets[first] / channels;
      (*this)({pixel, pixel + end - first}, columns);
    }
  }

 private:
  const Routine& kernel_;
  void* const* data_;
};

}  // namespace graphopt::runtime
