// Attention by tiles of scores, which are never stored. A block computes one tile of one result,
// so no sum is shared between blocks, and any depth will do.
#pragma once

#include <type_traits>

#include "runtime/cuda/floats.h"
#include "runtime/cuda/tiles.h"
#include "runtime/quick_draw.h"

namespace graphopt::runtime::cuda {

// A tensor of [batch, heads, rows, columns].
struct Heads {
  void* data;
  i64 strides[4];

  [[nodiscard]] __device__ __forceinline__ i64 at(i64 batch, i64 head, i64 row) const {
    return (batch * strides[0]) + (head * strides[1]) + (row * strides[2]);
  }
};

struct AttentionCall {
  Heads query, key, value, mask, out, logsumexp, grad_out, grad_query, grad_key, grad_value;
  Heads deltas;     // for each query, the product of its output and that one's gradient
  const u32* seed;  // the halves of dropout's key
  Float mask_type;
  int batch, heads, key_heads, queries, keys, depth, value_depth;
  int column_tiles;  // of the result
  bool is_causal, mask_fills, hidden_rows_are_nan, splits_logsumexp;
  f64 scale, dropout;
};

template <Float kType>
struct Attention {
  using T = std::conditional_t<kType == Float::F64, f64, f32>;
  static constexpr Float kWide = kType == Float::F64 ? Float::F64 : Float::F32;

  // Where a block works, or with which tile of scores.
  struct Place {
    int batch, head, row, column;
  };

  // A head's matrix from some row and column on.
  struct Window {
    void* data;
    i64 first, stride;
    int rows, columns;

    __device__ __forceinline__ T operator()(int row, int column) const {
      return row < rows && column < columns ? read<T>(kType, data, first + (row * stride) + column)
                                            : T{0};
    }
    __device__ __forceinline__ void store(const Tile<T>& tile) const {
      for_each_own([&](int i, int j) {
        if (own_row(i) < rows && own_column(j) < columns)
          write(kType, data, first + (own_row(i) * stride) + own_column(j), tile.at[i][j]);
      });
    }
  };

  GRAPHOPT_DEVICE Window window(const Heads& tensor, Place at, int rows, int columns) {
    return {tensor.data, tensor.at(at.batch, at.head, at.row) + at.column, tensor.strides[2],
            rows - at.row, columns - at.column};
  }

  GRAPHOPT_DEVICE Place own_place(const AttentionCall& call, int heads, int rows) {
    const int row_tiles = (rows + kTile - 1) / kTile;
    const auto block = static_cast<int>(blockIdx.x);
    const int tile = block / call.column_tiles;
    return {tile / row_tiles / heads, tile / row_tiles % heads, tile % row_tiles * kTile,
            block % call.column_tiles * kTile};
  }

  GRAPHOPT_DEVICE int key_head(const AttentionCall& call, int head) {
    return head / (call.heads / call.key_heads);
  }

  GRAPHOPT_DEVICE int visible_keys(const AttentionCall& call, int first_query) {
    return call.is_causal && first_query + kTile < call.keys ? first_query + kTile : call.keys;
  }

  GRAPHOPT_DEVICE bool is_hidden(const AttentionCall& call, int query, int key) {
    return query >= call.queries || key >= call.keys || (call.is_causal && key > query);
  }

  GRAPHOPT_DEVICE T mask_at(const AttentionCall& call, Place at, int query, int key) {
    return read<T>(call.mask_type, call.mask.data,
                   call.mask.at(at.batch, at.head, query) + (key * call.mask.strides[3]));
  }

  // Whether the mask hides a whole tile of scores, which then adds nothing to any result. A query
  // that sees no key at all must still spread its NaN in backward, if it gets one.
  GRAPHOPT_DEVICE bool is_masked_out(const AttentionCall& call, Place at, bool is_backward) {
    if (call.mask.data == nullptr) return false;
    bool matters = false;
    for_each_own([&](int i, int j) {
      const int query = at.row + own_row(i);
      const int key = at.column + own_column(j);
      if (is_hidden(call, query, key)) return;
      matters = matters || mask_at(call, at, query, key) != -T(INFINITY);
      if (!is_backward || !call.hidden_rows_are_nan || j > 0) return;
      matters = matters || isnan(read<T>(kWide, call.logsumexp.data,
                                         call.logsumexp.at(at.batch, at.head, query)));
    });
    return __syncthreads_or(static_cast<int>(matters)) == 0;
  }

  // Sets a bit of `filled` for each own logit that the mask replaced.
  GRAPHOPT_DEVICE Tile<T> logits(const AttentionCall& call, Stage<T>& stage, Place at,
                                 unsigned& filled) {
    Tile<T> tile = row_products(
        stage, window(call.query, {at.batch, at.head, at.row, 0}, call.queries, call.depth),
        window(call.key, {at.batch, key_head(call, at.head), at.column, 0}, call.keys, call.depth));
    filled = 0;
    for_each_own([&](int i, int j) {
      const int query = at.row + own_row(i);
      const int key = at.column + own_column(j);
      T& logit = tile.at[i][j];
      logit = is_hidden(call, query, key) ? -T(INFINITY) : logit * static_cast<T>(call.scale);
      if (call.mask.data == nullptr || is_hidden(call, query, key)) return;
      const T mask = mask_at(call, at, query, key);
      const bool fills = call.mask_fills && mask != 0;
      logit = fills ? mask : logit + mask;
      filled |= static_cast<unsigned>(fills) << ((i * kOwn) + j);
    });
    return tile;
  }

  // Drops the same elements of a tile of scores in forward and in backward.
  GRAPHOPT_DEVICE void drop_out(const AttentionCall& call, Place at, Tile<T>& tile) {
    if (call.seed == nullptr) return;
    const u64 key = call.seed[0] | (u64{call.seed[1]} << 32);
    const u64 first_row =
        (((static_cast<u64>(at.batch) * call.heads) + at.head) * call.queries) + at.row;
    const f32 threshold = static_cast<f32>(1 - call.dropout) * 0x1p24F;
    const auto scale = static_cast<T>(1 / (1 - call.dropout));
    for_each_own([&](int i, int j) {
      const u64 position = ((first_row + own_row(i)) * call.keys) + at.column + own_column(j);
      const auto bits = quick_bits<u32>(key, position, position >> 32);
      tile.at[i][j] *= static_cast<f32>(bits) < threshold ? scale : T{0};
    });
  }

  GRAPHOPT_DEVICE void attend(const AttentionCall& call, Stage<T>& stage) {
    const Place own = own_place(call, call.heads, call.queries);
    Tile<T> total;
    T maxima[kOwn] = {-T(INFINITY), -T(INFINITY), -T(INFINITY), -T(INFINITY)};
    T sums[kOwn] = {};
    for (int key = 0; key < visible_keys(call, own.row); key += kTile) {
      const Place at{own.batch, own.head, own.row, key};
      if (is_masked_out(call, at, false)) continue;
      unsigned filled = 0;
      Tile<T> weights = logits(call, stage, at, filled);
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        advance_softmax(weights.at[i], maxima[i], sums[i], total.at[i]);
      drop_out(call, at, weights);
      const Place values{own.batch, key_head(call, own.head), key, own.column};
      add_weighted<false>(stage, weights, window(call.value, values, call.keys, call.value_depth),
                          total);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) finish_row(call, own, i, maxima[i], sums[i], total.at[i]);
    window(call.out, own, call.queries, call.value_depth).store(total);
  }

  // Turns logits into weights, and rescales what came before to the new maximum.
  GRAPHOPT_DEVICE void advance_softmax(T* row, T& maximum, T& sum, T* total) {
    const auto larger = [](T a, T b) { return fmax(a, b); };
    const T before = maximum;
    maximum =
        across_row(larger(larger(larger(row[0], row[1]), larger(row[2], row[3])), before), larger);
    const T shift = maximum == -T(INFINITY) ? T{0} : maximum;
    const T shrink = exp(before - shift);
    sum *= shrink;
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      sum += row[j] = exp(row[j] - shift);
      total[j] *= shrink;
    }
  }

  // As in PyTorch's op, a query that sees no key gets zeros, and a logsumexp of zero.
  GRAPHOPT_DEVICE void finish_row(const AttentionCall& call, Place own, int i, T maximum, T own_sum,
                                  T* total) {
    const T sum = across_row(own_sum, [](T a, T b) { return a + b; });
    const T hidden = call.hidden_rows_are_nan ? T(NAN) : T{0};
#pragma unroll
    for (int j = 0; j < kOwn; ++j) total[j] *= sum == 0 ? hidden + 1 : 1 / sum;
    const int query = own.row + own_row(i);
    if (query >= call.queries || own.column + own_column(0) != 0) return;
    const i64 at = call.logsumexp.at(own.batch, own.head, query);
    const T first = sum == 0 ? hidden : maximum;
    const T rest = sum == 0 ? T{0} : log(sum);
    write(kWide, call.logsumexp.data, at, call.splits_logsumexp ? first : first + rest);
    if (call.splits_logsumexp)
      write(kWide, call.logsumexp.data, at + call.logsumexp.strides[3], rest);
  }

  GRAPHOPT_DEVICE void find_deltas(const AttentionCall& call) {
    const Place own = own_place(call, call.heads, call.queries);
    const Window out = window(call.out, own, call.queries, call.value_depth);
    const Window gradient = window(call.grad_out, own, call.queries, call.value_depth);
    for (int i = 0; i < kOwn; ++i) {
      T sum = 0;
      for (int column = own_column(0) / kOwn; column < out.columns; column += kThreadsAcross)
        sum = fma(out(own_row(i), column), gradient(own_row(i), column), sum);
      sum = across_row(sum, [](T a, T b) { return a + b; });
      if (own_column(0) == 0 && own_row(i) < out.rows)
        write(kWide, call.deltas.data, call.deltas.at(own.batch, own.head, own.row + own_row(i)),
              sum);
    }
  }

  // Gives a tile's weights before dropout, and the gradients of its scores.
  GRAPHOPT_DEVICE void differentiate(const AttentionCall& call, Stage<T>& stage, Place at,
                                     Tile<T>& weights, Tile<T>& gradients) {
    unsigned filled = 0;
    weights = logits(call, stage, at, filled);
    const Place values{at.batch, key_head(call, at.head), at.column, 0};
    gradients = row_products(
        stage,
        window(call.grad_out, {at.batch, at.head, at.row, 0}, call.queries, call.value_depth),
        window(call.value, values, call.keys, call.value_depth));
    drop_out(call, at, gradients);
    for_each_own([&](int i, int j) {
      const int query = at.row + own_row(i);
      if (is_hidden(call, query, at.column + own_column(j))) {
        weights.at[i][j] = gradients.at[i][j] = 0;
        return;
      }
      const Heads& logsumexp = call.logsumexp;
      const i64 row = logsumexp.at(at.batch, at.head, query);
      T exponent = weights.at[i][j] - read<T>(kWide, logsumexp.data, row);
      if (call.splits_logsumexp)
        exponent -= read<T>(kWide, logsumexp.data, row + logsumexp.strides[3]);
      const T weight = weights.at[i][j] = exp(exponent);
      const T delta = read<T>(kWide, call.deltas.data, call.deltas.at(at.batch, at.head, query));
      const bool is_filled = ((filled >> ((i * kOwn) + j)) & 1) != 0;
      gradients.at[i][j] =
          is_filled ? T{0} : weight * (gradients.at[i][j] - delta) * static_cast<T>(call.scale);
    });
  }

  GRAPHOPT_DEVICE void differentiate_queries(const AttentionCall& call, Stage<T>& stage) {
    const Place own = own_place(call, call.heads, call.queries);
    Tile<T> total;
    for (int key = 0; key < visible_keys(call, own.row); key += kTile) {
      const Place at{own.batch, own.head, own.row, key};
      if (is_masked_out(call, at, true)) continue;
      Tile<T> weights;
      Tile<T> gradients;
      differentiate(call, stage, at, weights, gradients);
      const Place keys{own.batch, key_head(call, own.head), key, own.column};
      add_weighted<false>(stage, gradients, window(call.key, keys, call.keys, call.depth), total);
    }
    window(call.grad_query, own, call.queries, call.depth).store(total);
  }

  GRAPHOPT_DEVICE void differentiate_keys_and_values(const AttentionCall& call, Stage<T>& stage) {
    const Place own = own_place(call, call.key_heads, call.keys);
    const int group = call.heads / call.key_heads;
    Tile<T> key_total;
    Tile<T> value_total;
    for (int head = own.head * group; head < (own.head + 1) * group; ++head) {
      for (int query = call.is_causal ? own.row : 0; query < call.queries; query += kTile) {
        const Place at{own.batch, head, query, own.row};
        if (is_masked_out(call, at, true)) continue;
        const Place rows{own.batch, head, query, own.column};
        Tile<T> weights;
        Tile<T> gradients;
        differentiate(call, stage, at, weights, gradients);
        add_weighted<true>(stage, gradients, window(call.query, rows, call.queries, call.depth),
                           key_total);
        drop_out(call, at, weights);
        add_weighted<true>(stage, weights,
                           window(call.grad_out, rows, call.queries, call.value_depth),
                           value_total);
      }
    }
    window(call.grad_key, own, call.keys, call.depth).store(key_total);
    window(call.grad_value, own, call.keys, call.value_depth).store(value_total);
  }
};

}  // namespace graphopt::runtime::cuda
