// The inner loops of the library routines. Each runs on one thread, for T float or double.
//
// The sources in this folder are compiled once per instruction set. The linker keeps one copy of an
// inline function, whichever set it was compiled for, so they call only functions that are always
// inlined or have internal linkage, and nothing from the standard library.
#pragma once

#include <cstdint>

#include "runtime/isa.h"

namespace graphopt::runtime {

// The rows of a product that share each load from a full panel, on every instruction set.
constexpr int64_t tile_height = 6;

// The rows of a matrix: evenly spaced, or at listed offsets.
template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;
  const int64_t* offsets = nullptr;

  [[gnu::always_inline]] T* operator[](int64_t row) const {
    return data + (offsets != nullptr ? offsets[row] : row * stride);
  }
  [[gnu::always_inline]] operator Rows<const T>() const { return {data, stride, offsets}; }
};

// A stretch of a product's summed axis, and its offset in each factor.
struct Run {
  int64_t a = 0;
  int64_t b = 0;
  int64_t length = 0;
};

// Rows of memory that will be needed next. A kernel fetches a few cache lines of them at a time, so
// that they arrive while it computes.
struct Prefetch {
  const char* row = nullptr;
  int64_t row_bytes = 0;
  int64_t row_stride = 0;
  int64_t rows_left = 0;
  int64_t pace = 0;      // in lines
  int64_t position = 0;  // in the row

  [[gnu::always_inline]] void advance() {
    if (rows_left == 0) return;
    int64_t at = position;
    for (int64_t left = pace; left > 0; --left) {
      __builtin_prefetch(row + at, 0, 2);
      at += cache_line;
      if (at < row_bytes) continue;
      at = 0;
      row += row_stride;
      if (--rows_left == 0) break;
    }
    position = at;
  }
};

// out = a b + addend. A convolution has a run for each tap.
template <typename T>
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  const Run* runs = nullptr;
  int64_t run_count = 0;
  Rows<const T> a;
  int64_t a_step = 1;    // along a run
  const T* b = nullptr;  // each row is readable up to a whole number of vectors
  int64_t b_step = 0;
  int64_t b_panel_stride = 0;  // between groups of `panel_width` columns
  Rows<const T> addend;        // optional; may be `out`
  Rows<T> out;
  Prefetch* prefetches = nullptr;  // each advances before each run of each tile
  int64_t prefetch_count = 0;
};

// Whether each row that is written goes on with zeros up to a whole number of vectors.
enum class Padding : uint8_t { None, Zeros };

template <typename T>
struct MatrixKernels {
  int64_t lanes;
  int64_t panel_width;
  void (*multiply)(const Product<T>& product);
  // `rows` and `columns` are those of `from`.
  void (*copy)(Rows<const T> from, Rows<T> to, int64_t rows, int64_t columns, Padding padding);
  void (*transpose)(Rows<const T> from, Rows<T> to, int64_t rows, int64_t columns, Padding padding);
  void (*accumulate)(const T* from, T* to, int64_t count);
  // dots[i] = a[i] . b[i] + addend[i]. The addend is optional, and may be `dots`.
  void (*dot_rows)(Rows<const T> a, Rows<const T> b, const T* addend, T* dots, int64_t rows,
                   int64_t columns);
};

// A kernel position of a convolution, and the offset of the pixel that it reads.
struct Tap {
  int64_t index = 0;
  int64_t source = 0;
};

// Pixels of a depthwise convolution that all have the same taps.
template <typename T>
struct DepthwisePixels {
  int64_t count = 0;
  int64_t channels = 0;
  const Tap* taps = nullptr;
  int64_t tap_count = 0;
  const T* source = nullptr;
  const int64_t* sources = nullptr;  // each pixel's offset, like the next
  const int64_t* targets = nullptr;
  int64_t weight_stride = 0;            // between taps; a whole number of vectors
  Prefetch* source_prefetch = nullptr;  // both advance before each vector of channels
  Prefetch* target_prefetch = nullptr;
};

template <typename T>
struct DepthwiseKernels {
  void (*convolve)(const DepthwisePixels<T>& pixels, const T* weights, const T* bias, T* out);
  void (*accumulate_gradient)(const DepthwisePixels<T>& pixels, const T* grad_out, T* grad_weights);
};

// Tiles in Winograd's domain: 16 planes, each a matrix of tiles by channels.
struct WinogradTiles {
  float* data = nullptr;
  int64_t count = 0;
  int64_t channels = 0;  // a whole number of vectors
  int64_t tile_stride = 0;
  int64_t plane_stride = 0;
};

// `pixels` has the address of each pixel or tap of each tile, in row-major order.
struct WinogradKernels {
  using Encode = void (*)(const float* const* pixels, WinogradTiles tiles);
  // Adds the optional bias, and skips null pixels. Returns whether all
  // that it decoded is finite.
  using Decode = bool (*)(WinogradTiles tiles, const float* bias, float* const* pixels);
  Encode encode_source;           // from 4x4
  Encode encode_weights;          // from 3x3
  Encode encode_target_gradient;  // from 2x2
  Decode decode_target;           // to 2x2
  Decode decode_weight_gradient;  // to 3x3
};

// Whether a probability is kept depends only on the key, and on its position among all the scores.
template <typename T>
struct Dropout {
  T probability = 0;
  float share_kept = 1;  // rounded as generated kernels round it
  uint64_t key = 0;
  int64_t first_position = 0;  // of a tile
  int64_t row_length = 0;
};

// A tile of attention scores, a row for each query, padded to a whole number of vectors. The logits
// are scale * score + mask.
template <typename T>
struct Scores {
  int64_t queries = 0;
  int64_t keys = 0;
  Rows<T> values;
  T scale = 1;
  Rows<const T> mask;            // optional
  int64_t first_query_sees = 0;  // how many keys; each later query sees one more
  bool mask_fills = false;       // the mask's nonzero entries are the logits instead
  Dropout<T> dropout;
  bool corrects_mean = false;  // the rows are whole, and the output was rounded to half precision
};

// A softmax over the keys seen so far.
template <typename T>
struct RunningSoftmax {
  T* maximum;
  T* sum;  // of exp(logit - maximum)
};

template <typename T>
struct AttentionKernels {
  // Turns scores into exp(logit - maximum), after dropout. Each query's earlier terms shrink by its
  // `correction`.
  void (*advance_softmax)(const Scores<T>& scores, RunningSoftmax<T> softmax, T* correction);
  // Turns scores into probabilities after dropout, and the gradients of those into the scores'.
  void (*softmax_gradient)(const Scores<T>& scores, const T* maximum, const T* log_sum,
                           const T* out_dot_grad, Rows<T> gradients);
  void (*scale_rows)(Rows<T> matrix, const T* factors, int64_t rows, int64_t columns);
  bool (*all_finite)(Rows<const T> matrix, int64_t rows, int64_t columns);
  bool (*all_equal)(Rows<const T> matrix, T value, int64_t rows, int64_t columns);
};

template <typename T>
struct LossKernels {
  // Returns the cross entropy of a row of logits, and leaves in it the gradient of `weight` times
  // that. The row is padded to a whole number of vectors.
  T (*cross_entropy)(T* logits, int64_t classes, int64_t target, T weight);
};

struct ConversionKernels {
  using Convert = void (*)(const void* from, void* to, int64_t count);
  Convert bf16_to_f32;
  Convert f32_to_bf16;
  Convert f16_to_f32;
  Convert f32_to_f16;
  Convert f32_to_f64;
  Convert round_to_bf16;  // from f32 to f32
};

}  // namespace graphopt::runtime
