// Packs a product's weights into the strips that kernels/narrow.h describes.
#pragma once

#include "runtime/matmul/problem.h"

namespace graphopt::runtime {

class Strips {
 public:
  // `matmul.codes` may also be f32, which `rounds_to_bf16` can narrow.
  Strips(const Routines::QuantizedMatmul& matmul, bool rounds_to_bf16);

  [[nodiscard]] int64_t width() const { return packer_.matrices.lanes; }
  [[nodiscard]] int64_t count() const { return ceil_div(columns_, width()); }
  [[nodiscard]] bool is_frozen() const;
  [[nodiscard]] Element stored() const { return stored_; }
  [[nodiscard]] bool holds_floats() const { return general_.code != Code::I8; }
  // Every number, other than the operands' values, on which the packed bytes depend.
  [[nodiscard]] std::vector<int64_t> layout() const;

  // One that holds any values.
  [[nodiscard]] const StripFormat& general_format() const { return general_; }
  // The smallest that holds these values exactly: four bits for codes that span at most 16, f16 for
  // scales that are no finer, and no shifts where all groups have the same zero.
  struct Fit {
    StripFormat format;
    int middle = 0;  // the code that four bits hold as 0
  };
  [[nodiscard]] Fit fit(void* const* data) const;

  // `memory` has room for these strips in the general format.
  void pack(void* const* data, const Fit& fit, Interval strips, char* memory) const;
  // Without a pace yet.
  [[nodiscard]] Prefetch prefetch(void* const* data, Interval strips) const;

 private:
  void lay_out(StripFormat& format) const;
  void pack_groups(void* const* data, const StripFormat& format, int middle, Interval columns,
                   char* strip) const;
  void pack_nibbles(AnyMatrix codes, int middle, Interval columns, char* words) const;

  WordPacker packer_;
  Layout codes_;
  Operand zeros_, scales_, offsets_;
  Element stored_;
  int64_t depth_;
  int64_t columns_;
  StripFormat general_;
};

}  // namespace graphopt::runtime
