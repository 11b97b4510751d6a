// The inner loops for operands that are narrower than f32. The rules of kernels.h hold here too.
//
// Products read such operands as words: 32 bits that hold neighbours along the summed axis, the
// first in the lowest bits. Words are moved, packed and transposed as if they were floats.
#pragma once

#include "runtime/kernels/kernels.h"

namespace graphopt::runtime {

enum class Element : uint8_t { F32, Bf16, F16, I8, U8, I32 };

[[gnu::always_inline]] constexpr int64_t bytes_of(Element element) {
  if (element == Element::I8 || element == Element::U8) return 1;
  return element == Element::Bf16 || element == Element::F16 ? 2 : 4;
}

// Evenly spaced lines of contiguous elements.
struct Lines {
  char* data = nullptr;
  int64_t stride = 0;  // in bytes
  Element element = Element::F32;

  [[gnu::always_inline]] char* operator[](int64_t line) const { return data + (line * stride); }
};

// Each of these writes words of `as`, and pads the rows with zeros to a whole number of vectors.
// `from` has that type, or is f32 and is rounded to bf16, or is i8 and has 128 added to make it u8.
struct WordKernels {
  // `from` has `lines` lines of `depth` elements. A row of `to` gets the words of one line.
  void (*pack_along)(Lines from, Element as, Rows<float> to, int64_t lines, int64_t depth);
  // `from` has `depth` lines of `width` elements. A row of `to` gets one word for each column.
  void (*pack_across)(Lines from, Element as, Rows<float> to, int64_t depth, int64_t width);
  // Null unless the CPU has an instruction for it.
  void (*multiply_bf16)(const Product<float>& product);
  // u8 by i8. The addend and the result are i32.
  void (*multiply_bytes)(const Product<float>& product);
  // out = from + addend, in any float types, or all in i32. The addend is optional.
  void (*convert)(Lines from, Lines addend, Lines out, int64_t lines, int64_t width);
};

// How a strip stores each weight. The integers are signed.
enum class Code : uint8_t { F32, Bf16, F16, I8, I4 };

[[gnu::always_inline]] constexpr int64_t codes_in_word(Code code) {
  if (code == Code::F32) return 1;
  if (code == Code::Bf16 || code == Code::F16) return 2;
  return code == Code::I8 ? 4 : 8;
}

// Weights for a vector of columns at a time. A weight is (code + shift) * scale + offset, with a
// scale, a shift and an offset for each group along the summed axis. A strip holds a vector of
// scales for each group, then the same of shifts and of offsets, and then a vector of words for
// each step along that axis.
struct StripFormat {
  Code code = Code::F32;
  bool has_scales = false;
  bool has_half_scales = false;  // They are f16, and not f32.
  bool has_shifts = false;
  bool has_offsets = false;
  float common_shift = 0;  // in the place of those for each group
  int64_t groups = 1;
  int64_t group_words = 0;
  int64_t shifts_start = 0;  // in bytes, like the next three
  int64_t offsets_start = 0;
  int64_t words_start = 0;
  int64_t bytes = 0;
  // Plain floats may lie as the other products read them: this many strips side by side, in a
  // panel.
  int64_t panel_strips = 1;
};

// out = a b, for whole strips of b.
struct StripProduct {
  int64_t rows = 0;
  int64_t strips = 0;
  Rows<const float> a;  // padded with zeros to whole words of b
  const StripFormat* format = nullptr;
  const char* b = nullptr;
  Rows<float> out;
  Prefetch* prefetch = nullptr;  // Without it, the strips themselves are prefetched.
  int64_t later_strips = 0;      // that follow these in memory, and that this thread will need
};

struct StripKernels {
  void (*multiply)(const StripProduct& product);
};

// One line of a depthwise convolution's target, whose pixels and the source's are f32 or bf16.
struct DepthwiseLine {
  int64_t channels = 0;
  int64_t source_pixels = 0;  // in a line, like the next two
  int64_t target_pixels = 0;
  int64_t padding = 0;
  const Tap* rows =
      nullptr;  // of the window that meet the source: a first tap, and a line's offset
  int64_t row_count = 0;
  const char* source = nullptr;
  char* target = nullptr;
  float* weights = nullptr;   // padded to whole vectors, like the bias
  int64_t weight_stride = 0;  // between taps
  const float* bias = nullptr;
  Prefetch* prefetch = nullptr;  // advances for each vector of about eight pixels
};

struct DepthwiseLineKernels {
  using Kernel = void (*)(const DepthwiseLine& line);
  struct Set {
    Kernel to_features = nullptr;
    Kernel to_image = nullptr;
    Kernel to_weights = nullptr;  // adds to them, and reads the target as the features' gradient
  };
  // By the taps and the stride along a line. They are null for an unusual window.
  Set (*find)(Element type, int64_t taps, int64_t stride);
};

}  // namespace graphopt::runtime
