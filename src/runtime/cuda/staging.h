#pragma once

#include <algorithm>
#include <optional>

#include "runtime/cuda/copy.h"
#include "runtime/cuda/cudnn_graphs.h"

namespace graphopt::runtime::cuda {

// A tensor as cuDNN gets it: itself, or a copy in scratch memory if it has another layout, needs
// padding, or turns out not to be aligned.
class Staged {
 public:
  // `margins` says, for each dim, where in `wanted` the real tensor starts. It may be empty.
  Staged(const Operand& real, const CudnnTensor& wanted, Dims margins, Scratch& scratch)
      : is_padded_(wanted.sizes != real.sizes) {
    const auto& [sizes, strides] = wanted;
    margins.resize(sizes.size());
    Dims shared = sizes;
    i64 span = 1;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      shared[dim] = std::clamp<i64>(sizes[dim] - margins[dim], 0, real.sizes[dim]);
      margin_bytes_ += margins[dim] * strides[dim] * real.dtype.bits / 8;
      span += (sizes[dim] - 1) * strides[dim];
      differs_ = differs_ || (sizes[dim] > 1 && strides[dim] != real.strides[dim]);
    }
    is_padded_ = is_padded_ || margin_bytes_ > 0;
    differs_ = differs_ || is_padded_;
    if (!differs_ && real.is_aligned) return;
    copies_ = {{real.dtype, shared, real.strides, strides},
               {real.dtype, shared, strides, real.strides},
               {real.dtype, sizes, strides, strides},
               {real.dtype, real.sizes, real.strides, real.strides}};
    is_cropped_ = shared != real.sizes;
    offset_ = scratch.reserve(span * real.dtype.bits / 8);
  }

  void* address(void* real, std::byte* scratch) const {
    return is_copied(real) ? Scratch::at(scratch, offset_) : real;
  }
  void bring_in(const void* real, std::byte* scratch) const {
    if (!is_copied(real)) return;
    if (is_padded_) copies_.value().all_staged.assign(nullptr, Scratch::at(scratch, offset_));
    copies_.value().in.assign(real, Scratch::at(scratch, offset_ + margin_bytes_));
  }
  void take_out(void* real, std::byte* scratch) const {
    if (!is_copied(real)) return;
    if (is_cropped_) copies_.value().all_real.assign(nullptr, real);
    copies_.value().out.assign(Scratch::at(scratch, offset_ + margin_bytes_), real);
  }

 private:
  struct Copies {
    StridedCopy in, out, all_staged, all_real;
  };

  [[nodiscard]] bool is_copied(const void* real) const {
    return differs_ || !is_wide_aligned(real);
  }

  bool is_padded_;
  bool differs_ = false;
  bool is_cropped_ = false;
  size_t offset_ = 0;
  size_t margin_bytes_ = 0;
  std::optional<Copies> copies_;
};

}  // namespace graphopt::runtime::cuda
