// What attention and its gradient share: their sizes, and the tiles of scores that they visit.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>

#include "runtime/kernels/kernels.h"
#include "runtime/routine.h"
#include "runtime/support/words.h"
#include "runtime/work.h"

namespace graphopt::runtime {

struct Head {
  int64_t batch = 0;
  int64_t index = 0;
};

// One operand, as a matrix for each head.
template <typename T>
class HeadMatrices {
 public:
  explicit HeadMatrices(const Operand& operand) : slot_(operand.slot), present_(operand.present) {
    for (size_t dim = 0; present_ && dim < operand.sizes.size(); ++dim) {
      if (operand.sizes[dim] > 1) strides_.at(dim) = operand.strides[dim];
    }
  }

  // Null for an absent operand.
  Matrix<T> of(void* const* data, Head head) const {
    if (!present_) return {};
    return {static_cast<T*>(data[slot_]) + (head.batch * strides_[0]) + (head.index * strides_[1]),
            strides_[2], strides_[3]};
  }

 private:
  size_t slot_;
  bool present_;
  std::array<int64_t, 4> strides_{0, 0, 0, 1};
};

template <typename T, int64_t TileQueries>
struct AttentionTiling {
  static constexpr int64_t tile_queries = TileQueries;
  // A block of keys and values, in all its packed forms, about fits the second-level cache.
  static constexpr int64_t max_tile_keys = 2048 / sizeof(T);
  // Roughly what the softmax spends on each score, in multiply-adds.
  static constexpr int64_t softmax_cost = 32;
  static constexpr T infinity = std::numeric_limits<T>::infinity();

  // `Description` is Routines::Attention or Routines::AttentionGradient.
  template <class Description>
  AttentionTiling(const Description& attention, int most_threads, bool was_bf16)
      : in_bf16(was_bf16 && words.kernels.multiply_bf16 != nullptr &&
                attention.key.sizes.at(3) > 0 && attention.value.sizes.at(3) > 0),
        batch(attention.query.sizes.at(0)),
        heads(attention.query.sizes.at(1)),
        key_heads(attention.key.sizes.at(1)),
        queries(attention.query.sizes.at(2)),
        keys(attention.key.sizes.at(2)),
        depth(attention.query.sizes.at(3)),
        value_depth(attention.value.sizes.at(3)),
        is_causal(attention.scoring.is_causal),
        mask_fills(attention.scoring.mask_fills),
        hidden_rows_are_nan(attention.scoring.hidden_rows_are_nan && keys > 0),
        splits_logsumexp(attention.logsumexp.sizes.size() == 4),
        scale(static_cast<T>(attention.scoring.scale)),
        dropout_probability(attention.scoring.dropout_probability),
        seed(attention.seed),
        tile_keys(even_block(keys, max_tile_keys, matrices.panel_width)),
        threads(useful_threads(static_cast<double>(batch * heads * queries) *
                                   static_cast<double>(keys * (depth + value_depth + softmax_cost)),
                               most_threads)) {}

  // Not a power of two, so that a column of the tile falls into different cache sets.
  [[nodiscard]] int64_t tile_stride() const { return tile_keys + matrices.lanes; }
  [[nodiscard]] int64_t tile_size() const { return tile_queries * tile_stride(); }
  [[nodiscard]] int64_t heads_per_key() const { return heads / key_heads; }

  [[nodiscard]] bool is_finite(Matrix<const T> matrix, Interval rows, int64_t columns) const {
    return kernels.all_finite(matrix.from(rows.begin, 0).rows(), rows.size(), columns);
  }

  // The part of a block of keys that some of the queries can see. It starts on a panel. A key that
  // the mask hides still spreads a NaN or an infinity, so it is dropped only if all is `finite`.
  template <typename Finite>
  Interval visible_keys(Interval rows, Interval block, Matrix<const T> mask, Finite& finite) const {
    Interval visible{block.begin, is_causal ? std::min(block.end, rows.end) : block.end};
    if (mask.data == nullptr || mask.column_stride != 1 || visible.empty()) return visible;

    const auto hides = [&](int64_t begin, int64_t end) {
      // The corners settle most cases without a scan.
      return *mask.from(rows.end - 1, begin).data == -infinity &&
             *mask.from(rows.begin, end - 1).data == -infinity &&
             kernels.all_equal(mask.from(rows.begin, begin).rows(), -infinity,
                               mask.row_stride == 0 ? 1 : rows.size(), end - begin);
    };
    // Bisects the last row for where a hidden tail would start, then checks the guess.
    int64_t low = 0;
    for (int64_t high = ceil_div(visible.size(), matrices.lanes); low < high;) {
      const int64_t middle = (low + high) / 2;
      if (*mask.from(rows.end - 1, block.begin + (middle * matrices.lanes)).data == -infinity) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const int64_t tail = block.begin + (low * matrices.lanes);
    if (tail < visible.end && hides(tail, visible.end) && finite()) visible.end = tail;
    while (visible.size() > matrices.panel_width &&
           hides(visible.begin, visible.begin + matrices.panel_width) && finite()) {
      visible.begin += matrices.panel_width;
    }
    return visible;
  }

  // Rows of a head are short and far apart, which the hardware does not prefetch. The result
  // advances once for each tile of `rows` queries.
  [[nodiscard]] static Prefetch prefetch(Matrix<const T> matrix, Interval some, int64_t columns,
                                         int64_t rows) {
    Prefetch prefetch = prefetch_of(matrix.from(some.begin, 0), some.size(), columns);
    prefetch.pace = ceil_div(prefetch.rows_left * ceil_div(prefetch.row_bytes, cache_line),
                             std::max<int64_t>(ceil_div(rows, tile_queries), 1));
    return prefetch;
  }

  // For `multiply_by_keys`.
  [[nodiscard]] int64_t spare_size() const {
    return in_bf16 ? WordPacker::left_size(tile_queries, std::max(depth, value_depth)) : 0;
  }

  // Packs some keys or values, `length` elements each, for `multiply_by_keys`.
  Panels<T> pack_keys(Matrix<const T> from, int64_t count, int64_t length, T* memory) const {
    if constexpr (std::is_same_v<T, float>) {
      if (in_bf16)
        return words.pack_right(AnyMatrix::of(from.transposed()), Element::Bf16, length, count,
                                memory);
    }
    return pack(matrices, from.transposed(), length, count, memory);
  }

  // tile = a b, where b is the `visible` columns of a packed block that starts at `first_key`.
  void multiply_by_keys(Matrix<const T> a, Interval rows, int64_t length, Panels<T> b,
                        int64_t first_key, Interval visible, T* tile, T* spare) const {
    b.data += (visible.begin - first_key) / matrices.panel_width * b.panel_stride;
    if constexpr (std::is_same_v<T, float>) {
      if (in_bf16) {
        return words.multiply(Element::Bf16, {rows.size(), visible.size(), ceil_div(length, 2)},
                              words.pack_left(AnyMatrix::of(a.from(rows.begin, 0)), Element::Bf16,
                                              rows.size(), length, spare),
                              b, {}, {tile, tile_stride()});
      }
    }
    multiply<T>(matrices, {rows.size(), visible.size(), length}, a.from(rows.begin, 0), b, {},
                {tile, tile_stride()});
  }

  // out = tile b + addend, where b is the `visible` rows of such a block.
  void sum_over_keys(const T* tile, Interval rows, Panels<T> b, int64_t first_key, Interval visible,
                     int64_t columns, Rows<const T> addend, Rows<T> out) const {
    b.data += (visible.begin - first_key) * b.row_stride;
    multiply<T>(matrices, {rows.size(), columns, visible.size()}, {tile, tile_stride()}, b, addend,
                out);
  }

  // For a tile at the head's first query and key.
  [[nodiscard]] Dropout<T> dropout(void* const* data, Head head) const {
    if (dropout_probability == 0) return {};
    uint64_t key = 0;
    std::memcpy(&key, seed.in(data), sizeof key);
    return {static_cast<T>(dropout_probability), static_cast<float>(1 - dropout_probability), key,
            ((head.batch * heads) + head.index) * queries * keys, keys};
  }

  // `spare` is a tile for a mask whose rows are not contiguous.
  Scores<T> scores(T* tile, Interval rows, Interval visible, Matrix<const T> mask, T* spare,
                   Dropout<T> dropout) const {
    dropout.first_position += (rows.begin * keys) + visible.begin;
    Scores<T> result{.queries = rows.size(),
                     .keys = visible.size(),
                     .values = {tile, tile_stride()},
                     .scale = scale,
                     .first_query_sees = is_causal ? rows.begin + 1 - visible.begin : keys,
                     .mask_fills = mask_fills && mask.data != nullptr,
                     .dropout = dropout};
    if (mask.data == nullptr) return result;
    mask = mask.from(rows.begin, visible.begin);
    if (mask.column_stride != 1) {
      gather<T>(matrices, mask, {spare, tile_stride()}, rows.size(), visible.size(), Padding::None);
      mask = {spare, tile_stride()};
    }
    result.mask = mask.rows();
    return result;
  }

  MatrixKernels<T> matrices = best_kernels<MatrixKernels<T>>();
  AttentionKernels<T> kernels = best_kernels<AttentionKernels<T>>();
  WordPacker words;
  // The products of two operands then use the CPU's bf16 instructions, which loses nothing. Those
  // of probabilities would have to round them, and so stay in f32.
  bool in_bf16;
  int64_t batch;
  int64_t heads;
  int64_t key_heads;
  int64_t queries;
  int64_t keys;
  int64_t depth;
  int64_t value_depth;
  bool is_causal;
  bool mask_fills;
  bool hidden_rows_are_nan;
  bool splits_logsumexp;
  T scale;
  double dropout_probability;
  Operand seed;
  int64_t tile_keys;
  int threads;
};

// Null unless there is one query for each head, without dropout.
RoutinePointer try_one_query(const Routines::Attention& attention, int threads);

// Evaluates a condition at most once, and only if asked.
template <typename Condition>
auto lazily(Condition condition) {
  return [condition, known = std::optional<bool>()]() mutable {
    if (!known) known = condition();
    return *known;
  };
}

template <typename T>
void fill_rows(Matrix<T> matrix, Interval rows, int64_t columns, T value) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    std::fill_n(matrix.from(row, 0).data, columns, value);
  }
}

}  // namespace graphopt::runtime
