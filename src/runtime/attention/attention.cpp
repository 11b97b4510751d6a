// Attention by tiles of scores, with a running softmax across blocks of keys.
#include <algorithm>
#include <cmath>

#include "runtime/attention/tiling.h"
#include "runtime/routine.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

template <typename T>
class Attention final : public Routine {
  using Tiling = AttentionTiling<T, 4 * tile_height>;

 public:
  Attention(const Routines::Attention& attention, int threads, bool was_bf16)
      : tiling_(attention, threads, was_bf16),
        query_(attention.query),
        key_(attention.key),
        value_(attention.value),
        mask_(attention.mask),
        out_(attention.out),
        logsumexp_(attention.logsumexp),
        task_queries_(choose_task_queries()),
        keys_(reserve(packed_size(tiling_.matrices, tiling_.depth, tiling_.tile_keys))),
        values_(reserve(packed_size(tiling_.matrices, tiling_.tile_keys, tiling_.value_depth))),
        scores_(reserve(tiling_.tile_size())),
        mask_tile_(reserve(tiling_.tile_size())),
        spare_(reserve(tiling_.spare_size())),
        maxima_(reserve(task_queries_)),
        sums_(reserve(task_queries_)),
        factors_(reserve(task_queries_)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    const int64_t parts = ceil_div(tiling_.queries, task_queries_);
    const int64_t tasks = tiling_.batch * tiling_.heads * parts;
    const auto run_task = [&](int64_t task, int worker) {
      // Under a causal mask the last queries cost most, so they start first.
      const int64_t first = (parts - 1 - (task % parts)) * task_queries_;
      const Head head{task / parts / tiling_.heads, task / parts % tiling_.heads};
      attend(data, head, block_at(first, task_queries_, {0, tiling_.queries}), scratch, worker);
    };
    if (parts > 1) {
      for_each_uneven_task(tiling_.threads, tasks, run_task);
    } else {
      for_each_task(tiling_.threads, tasks, run_task);
    }
  }

 private:
  ScratchArray<T> reserve(int64_t count) { return scratch_.reserve<T>(count, tiling_.threads); }

  // Each task packs the keys and values again, so heads are divided only as far as needed.
  [[nodiscard]] int64_t choose_task_queries() const {
    // Packing is negligible beside this many tiles of queries, so a longer task would gain nothing.
    constexpr int64_t limit = 32 * Tiling::tile_queries;
    const int64_t heads = tiling_.batch * tiling_.heads;
    const int64_t parts =
        heads % tiling_.threads == 0 ? 1 : ceil_div(int64_t{4} * tiling_.threads, heads);
    return even_block(tiling_.queries, std::min(limit, ceil_div(tiling_.queries, parts)),
                      Tiling::tile_queries);
  }

  void attend(void* const* data, Head head, Interval mine, std::byte* scratch, int worker) const {
    const Tiling& t = tiling_;
    const Head key_head{head.batch, head.index / t.heads_per_key()};
    const Matrix<const T> query = query_.of(data, head);
    const Matrix<const T> key = key_.of(data, key_head);
    const Matrix<const T> value = value_.of(data, key_head);
    const Matrix<const T> mask = mask_.of(data, head);
    const Matrix<T> out = out_.of(data, head);
    const Dropout<T> dropout = t.dropout(data, head);
    T* tile = scores_.in(scratch, worker);
    T* maxima = maxima_.in(scratch, worker);
    T* sums = sums_.in(scratch, worker);
    T* factors = factors_.in(scratch, worker);
    std::fill_n(maxima, mine.size(), -Tiling::infinity);
    std::fill_n(sums, mine.size(), T{0});

    const Interval all_keys{0, t.is_causal ? std::min(t.keys, mine.end) : t.keys};
    std::array<Prefetch, 4> prefetches;
    if (const Head next{head.batch, head.index + 1};
        next.index < t.heads && t.keys <= t.tile_keys) {
      const Head next_keys{next.batch, next.index / t.heads_per_key()};
      prefetches = {t.prefetch(query_.of(data, next), mine, t.depth, mine.size()),
                    t.prefetch(key_.of(data, next_keys), all_keys, t.depth, mine.size()),
                    t.prefetch(value_.of(data, next_keys), all_keys, t.value_depth, mine.size()),
                    t.prefetch(out_.of(data, next), mine, t.value_depth, mine.size())};
    }
    if (all_keys.empty()) fill_rows(out, mine, t.value_depth, T{0});
    for (int64_t first_key = 0; first_key < all_keys.end; first_key += t.tile_keys) {
      const Interval block = block_at(first_key, t.tile_keys, all_keys);
      const Panels<T> keys =
          t.pack_keys(key.from(first_key, 0), block.size(), t.depth, keys_.in(scratch, worker));
      const Panels<T> values = pack(t.matrices, value.from(first_key, 0), block.size(),
                                    t.value_depth, values_.in(scratch, worker));
      auto finite = lazily([&] {
        return t.is_finite(query, mine, t.depth) && t.is_finite(key, block, t.depth) &&
               t.is_finite(value, block, t.value_depth);
      });

      for (int64_t first = mine.begin; first < mine.end; first += Tiling::tile_queries) {
        const Interval rows = block_at(first, Tiling::tile_queries, mine);
        for (Prefetch& prefetch : prefetches) prefetch.advance();
        const Interval visible = t.visible_keys(rows, block, mask, finite);
        if (visible.empty()) {
          if (first_key == 0) fill_rows(out, rows, t.value_depth, T{0});
          continue;
        }
        t.multiply_by_keys(query, rows, t.depth, keys, first_key, visible, tile,
                           spare_.in(scratch, worker));
        t.kernels.advance_softmax(
            t.scores(tile, rows, visible, mask, mask_tile_.in(scratch, worker), dropout),
            {maxima + (first - mine.begin), sums + (first - mine.begin)}, factors);
        const Rows<T> results = out.from(first, 0).rows();
        if (first_key > 0) t.kernels.scale_rows(results, factors, rows.size(), t.value_depth);
        t.sum_over_keys(tile, rows, values, first_key, visible, t.value_depth,
                        first_key > 0 ? results : Rows<T>{}, results);
      }
    }
    normalize(out.from(mine.begin, 0), logsumexp_.of(data, head).from(mine.begin, 0), mine.size(),
              {maxima, sums}, factors);
  }

  // As in PyTorch's op, a query that sees no key gets zeros, and a logsumexp of zero.
  void normalize(Matrix<T> out, Matrix<T> logsumexp, int64_t rows, RunningSoftmax<T> softmax,
                 T* factors) const {
    for (int64_t row = 0; row < rows; ++row) {
      const T sum = softmax.sum[row];
      const T hidden = tiling_.hidden_rows_are_nan ? std::numeric_limits<T>::quiet_NaN() : 0;
      const T maximum = sum == 0 ? hidden : softmax.maximum[row];
      const T log_sum = sum == 0 ? 0 : std::log(sum);
      factors[row] = sum == 0 ? hidden + 1 : 1 / sum;
      *logsumexp.from(row, 0).data = tiling_.splits_logsumexp ? maximum : maximum + log_sum;
      if (tiling_.splits_logsumexp) *logsumexp.from(row, 1).data = log_sum;
    }
    tiling_.kernels.scale_rows(out.rows(), factors, rows, tiling_.value_depth);
  }

  Tiling tiling_;
  HeadMatrices<T> query_, key_, value_, mask_, out_, logsumexp_;
  int64_t task_queries_;
  ScratchLayout scratch_;
  ScratchArray<T> keys_, values_, scores_, mask_tile_, spare_, maxima_, sums_, factors_;
};

template <typename T, bool WasBf16 = false>
RoutinePointer make_in(const Routines::Attention& attention, int threads) {
  return std::make_unique<Attention<T>>(attention, threads, WasBf16);
}

}  // namespace

RoutinePointer make_attention(const RoutineSpec& spec) {
  const auto attention = spec.read<Routines::Attention>();
  if (RoutinePointer routine = try_one_query(attention, spec.threads)) return routine;
  return make_widened(attention, spec.threads,
                      is_bf16(attention.query.dtype) ? &make_in<float, true> : &make_in<float>,
                      make_in<double>);
}

}  // namespace graphopt::runtime
