// Attention for one query, as in decoding. Its time goes into reading the cache, so it reads only
// the part that the mask leaves visible, and reads that once for all the heads that share it.
#include <algorithm>
#include <cmath>

#include "runtime/attention/tiling.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr int64_t block_keys = 64;  // so that a block and its copies fit the first-level cache

// A matrix with a row for each of some heads, or for each key.
AnyMatrix matrix_of(const Operand& operand, void* const* data, Head head, size_t row_dim) {
  const int64_t size = operand.dtype.bits / 8;
  const int64_t offset = (head.batch * operand.strides[0]) + (head.index * operand.strides[1]);
  return {{operand.in<char>(data) + (offset * size), operand.strides[row_dim] * size, size},
          element_of(operand.dtype)};
}

class OneQuery final : public Routine {
 public:
  OneQuery(const Routines::Attention& attention, int threads)
      : attention_(attention),
        key_heads_(attention.key.sizes[1]),
        all_key_heads_(attention.key.sizes[0] * key_heads_),
        rows_(attention.query.sizes[1] / key_heads_),
        mask_rows_(attention.mask.present && attention.mask.strides[1] != 0 ? rows_ : 1),
        keys_(attention.key.sizes[2]),
        depth_(attention.key.sizes[3]),
        value_depth_(attention.value.sizes[3]),
        stride_(round_up(std::max(depth_, value_depth_), matrices_.lanes)),
        threads_(useful_threads(
            static_cast<double>(all_key_heads_ * keys_ * (depth_ + value_depth_) * 2 * move_cost),
            threads)),
        parts_(parts_to_balance(all_key_heads_, threads_)),
        queries_(scratch_.reserve<float>(rows_ * stride_, threads_)),
        masks_(scratch_.reserve<float>(mask_rows_ * keys_, threads_)),
        staged_(scratch_.reserve<float>(block_keys * stride_, threads_)),
        panels_(scratch_.reserve<float>(packed_size(matrices_, depth_, block_keys), threads_)),
        scores_(scratch_.reserve<float>(rows_ * block_keys, threads_)),
        factors_(scratch_.reserve<float>(rows_, threads_)),
        partials_(scratch_.reserve<float>(rows_ * (stride_ + 2), all_key_heads_ * parts_)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    for_each_task(threads_, all_key_heads_ * parts_, [&](int64_t task, int worker) {
      attend(data, scratch, worker, task);
      if (parts_ == 1) merge(data, scratch, task);
    });
    for (int64_t head = 0; parts_ > 1 && head < all_key_heads_; ++head) merge(data, scratch, head);
  }

 private:
  // What one part of the keys adds to a key head's results.
  struct Partial {
    Rows<float> values;
    RunningSoftmax<float> softmax;
  };

  [[nodiscard]] Partial partial(std::byte* scratch, int64_t task) const {
    float* const first = partials_.in(scratch, task);
    return {{first, stride_}, {first + (rows_ * stride_), first + (rows_ * (stride_ + 1))}};
  }

  [[nodiscard]] Head first_head(int64_t key_head) const {
    return {key_head / key_heads_, key_head % key_heads_ * rows_};
  }

  void widen(AnyMatrix from, Rows<float> to, int64_t rows, int64_t columns) const {
    words_.convert(from.rows(), {}, AnyMatrix::of({to.data, to.stride}).rows(), rows, columns);
  }

  // Without the hidden keys at either end.
  [[nodiscard]] Interval visible_in(Rows<const float> mask) const {
    const auto hides = [&](int64_t first, int64_t count) {
      return kernels_.all_equal({mask.data + first, mask.stride}, -infinity, mask_rows_, count);
    };
    Interval visible{0, keys_};
    for (const int64_t step : {256, 16, 1}) {
      while (visible.size() >= step && hides(visible.end - step, step)) visible.end -= step;
      while (visible.size() >= step && hides(visible.begin, step)) visible.begin += step;
    }
    return visible;
  }

  void attend(void* const* data, std::byte* scratch, int worker, int64_t task) const {
    const Head head = first_head(task / parts_);
    const Head key_head{head.batch, head.index / rows_};
    const Rows<float> queries{queries_.in(scratch, worker), stride_};
    const Rows<float> staged{staged_.in(scratch, worker), stride_};
    const Rows<float> scores{scores_.in(scratch, worker), block_keys};
    float* const factors = factors_.in(scratch, worker);
    widen(matrix_of(attention_.query, data, head, 1), queries, rows_, depth_);
    Rows<float> mask;
    Interval visible{0, keys_};
    if (attention_.mask.present) {
      mask = {masks_.in(scratch, worker), mask_rows_ > 1 ? keys_ : 0};
      widen(matrix_of(attention_.mask, data, head, 1), mask, mask_rows_, keys_);
      visible = visible_in(mask);
    }
    const auto [values, softmax] = partial(scratch, task);
    std::fill_n(values.data, rows_ * stride_, 0.0F);
    std::fill_n(softmax.maximum, rows_, -infinity);
    std::fill_n(softmax.sum, rows_, 0.0F);

    const Interval mine = share(visible.size(), task % parts_, parts_) + visible.begin;
    for (int64_t first = mine.begin; first < mine.end; first += block_keys) {
      const int64_t count = block_at(first, block_keys, mine).size();
      const AnyMatrix value = matrix_of(attention_.value, data, key_head, 2).from(first, 0);
      Prefetch prefetch = value.prefetch(count, value_depth_);
      prefetch.pace = count * ceil_div(stride_ * 4, cache_line);
      prefetch.advance();
      widen(matrix_of(attention_.key, data, key_head, 2).from(first, 0), staged, count, depth_);
      multiply<float>(matrices_, {rows_, count, depth_}, {queries.data, stride_},
                      pack<float>(matrices_, {staged.data, 1, stride_}, depth_, count,
                                  panels_.in(scratch, worker)),
                      {}, scores);
      kernels_.advance_softmax(
          {.queries = rows_,
           .keys = count,
           .values = scores,
           .scale = static_cast<float>(attention_.scoring.scale),
           .mask = {mask.data != nullptr ? mask.data + first : nullptr, mask.stride},
           .first_query_sees = count},
          softmax, factors);
      kernels_.scale_rows(values, factors, rows_, value_depth_);
      widen(value, staged, count, value_depth_);
      multiply<float>(matrices_, {rows_, value_depth_, count}, {scores.data, block_keys},
                      {staged.data, stride_, matrices_.panel_width}, values, values);
    }
  }

  // As in PyTorch's op, a query that sees no key gets zeros, and a logsumexp of zero.
  void merge(void* const* data, std::byte* scratch, int64_t key_head) const {
    const Head head = first_head(key_head);
    const Partial total = partial(scratch, key_head * parts_);
    const float hidden = attention_.scoring.hidden_rows_are_nan ? std::nanf("") : 0;
    for (int64_t row = 0; row < rows_; ++row) {
      float maximum = -infinity;
      for (int64_t part = 0; part < parts_; ++part)
        maximum =
            std::max(maximum, partial(scratch, (key_head * parts_) + part).softmax.maximum[row]);
      float sum = 0;
      for (int64_t part = 0; part < parts_; ++part) {
        const auto [values, softmax] = partial(scratch, (key_head * parts_) + part);
        const float factor = maximum == -infinity ? 1 : std::exp(softmax.maximum[row] - maximum);
        sum += softmax.sum[row] * factor;
        kernels_.scale_rows({values[row]}, &factor, 1, value_depth_);
        if (part > 0) matrices_.accumulate(values[row], total.values[row], value_depth_);
      }
      const float inverse = sum == 0 ? hidden + 1 : 1 / sum;
      kernels_.scale_rows({total.values[row]}, &inverse, 1, value_depth_);
      const Matrix<float> logsumexp = logsumexp_.of(data, {head.batch, head.index + row});
      const float log_sum = sum == 0 ? 0 : std::log(sum);
      *logsumexp.data = sum == 0 ? hidden : maximum;
      if (attention_.logsumexp.sizes.size() == 4) {
        *logsumexp.from(0, 1).data = log_sum;
      } else {
        *logsumexp.data += log_sum;
      }
    }
    words_.convert(AnyMatrix::of({total.values.data, stride_}).rows(), {},
                   matrix_of(attention_.out, data, head, 1).rows(), rows_, value_depth_);
  }

  MatrixKernels<float> matrices_ = best_kernels<MatrixKernels<float>>();
  AttentionKernels<float> kernels_ = best_kernels<AttentionKernels<float>>();
  WordKernels words_ = best_kernels<WordKernels>();
  Routines::Attention attention_;
  HeadMatrices<float> logsumexp_{attention_.logsumexp};
  int64_t key_heads_;
  int64_t all_key_heads_;  // in the batch
  int64_t rows_;           // the heads that share a key head
  int64_t mask_rows_;
  int64_t keys_;
  int64_t depth_;
  int64_t value_depth_;
  int64_t stride_;
  int threads_;
  int64_t parts_;  // of each head's keys
  ScratchLayout scratch_;
  ScratchArray<float> queries_, masks_, staged_, panels_, scores_, factors_, partials_;
};

}  // namespace

RoutinePointer try_one_query(const Routines::Attention& attention, int threads) {
  const Routines::Scoring& scoring = attention.scoring;
  const Operand& mask = attention.mask;
  if (attention.query.sizes.at(2) != 1 || scoring.is_causal || scoring.mask_fills ||
      scoring.dropout_probability != 0 || is_f64(attention.query.dtype) ||
      !is_f32(attention.logsumexp.dtype) || is_empty(attention.key) || is_empty(attention.out) ||
      (mask.present && mask.strides.at(3) != 1))
    return nullptr;
  return std::make_unique<OneQuery>(attention, threads);
}

}  // namespace graphopt::runtime
