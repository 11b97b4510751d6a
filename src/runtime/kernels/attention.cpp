// What attention does between its products.
#include "runtime/kernels/exponential.h"
#include "runtime/kernels/kernels.h"
#include "runtime/quick_draw.h"

namespace graphopt::runtime {
namespace {

// What dropout multiplies one query's probabilities by. With `kCarries`, the high half of their
// positions may change within the row, as it does once in 2^32 scores.
template <typename T, bool kCarries>
class DropoutRow {
 public:
  DropoutRow(const Dropout<T>& dropout, int64_t query)
      : threshold_(dropout.share_kept * 0x1p24F), factor_(1 / (1 - dropout.probability)) {
    const int64_t first = dropout.first_position + (query * dropout.row_length);
    // quick_bits would add each half of the key to that of each position. The row does so once.
    key_low_ = static_cast<uint32_t>(dropout.key);
    first_low_ = static_cast<uint32_t>(first);
    low_ = __builtin_convertvector(lane_numbers<T>(), Words) + (first_low_ + key_low_);
    high_ = Words{} + static_cast<uint32_t>((first >> 32) + (dropout.key >> 32));
  }

  [[gnu::always_inline]] Vector<T> operator[](int64_t column) const {
    using Integers = typename VectorOf<int32_t, lanes<T>>::Type;
    const Words low = low_ + static_cast<uint32_t>(column);
    Words high = high_;
    if constexpr (kCarries) high = low - key_low_ < first_low_ ? high + 1 : high;
    const auto bits = Integers(quick_bits(0, low, high));
    return __builtin_convertvector(bits, Vector<T>) < threshold_ ? broadcast(factor_) : Vector<T>{};
  }

 private:
  using Words = typename VectorOf<uint32_t, lanes<T>>::Type;

  T threshold_;
  T factor_;
  uint32_t key_low_;
  uint32_t first_low_;
  Words low_;
  Words high_;
};

// Whether the tile's positions differ in their high halves.
template <typename T>
bool carries(const Scores<T>& scores) {
  const int64_t first = scores.dropout.first_position;
  return (first ^ (first + (scores.queries * scores.dropout.row_length))) >> 32 != 0;
}

template <typename T>
struct NoDropout {
  NoDropout(const Dropout<T>& /*dropout*/, int64_t /*query*/) {}
  T operator[](int64_t /*column*/) const { return 1; }
};

// Calls body(key, logits) for each vector of a query's row. Keys it cannot see have logit -inf.
template <typename T, typename Body>
[[gnu::always_inline]] inline void for_each_logit(const Scores<T>& scores, int64_t query,
                                                  const Body& body) {
  const T* row = scores.values[query];
  const T* mask = scores.mask.data != nullptr ? scores.mask[query] : nullptr;
  const T scale = scores.scale;
  const int64_t keys = scores.keys;
  const int64_t seen = smaller(keys, scores.first_query_sees + query);
  const bool fills = scores.mask_fills;
  const auto masked = [fills](Vector<T> scaled, Vector<T> entries) {
    if (fills) return entries != 0 ? entries : scaled;
    return scaled + entries;
  };
  int64_t key = 0;
  for (; key + lanes<T> <= seen; key += lanes<T>) {
    const Vector<T> scaled = load(row + key) * scale;
    body(key, mask != nullptr ? masked(scaled, load(mask + key)) : scaled);
  }
  for (; key < keys; key += lanes<T>) {
    Vector<T> logits = load(row + key) * scale;
    if (mask != nullptr) logits = masked(logits, FirstLanes<T>(keys - key).load(mask + key));
    body(key, lane_numbers<T>() < static_cast<T>(seen - key) ? logits : broadcast(-infinity<T>));
  }
}

template <typename T, typename Factors>
void advance_softmax_with(const Scores<T>& scores, RunningSoftmax<T> softmax, T* correction) {
  // A NaN may be lost here, but still reaches the sum.
  const auto larger = [](Vector<T> a, Vector<T> b) { return a > b ? a : b; };
  const auto shift_for = [](T maximum) { return maximum == -infinity<T> ? 0 : maximum; };

  for (int64_t query = 0; query < scores.queries; ++query) {
    T* row = scores.values[query];
    Vector<T> maxima = broadcast(softmax.maximum[query]);
    for_each_logit(scores, query, [&](int64_t key, Vector<T> logits) {
      store(row + key, logits);
      maxima = larger(logits, maxima);
    });
    const T maximum = reduce_lanes<T>(maxima, larger);
    correction[query] = softmax.maximum[query] - shift_for(maximum);
    softmax.maximum[query] = maximum;
  }

  for (int64_t query = 0; query < scores.queries; query += lanes<T>) {
    const FirstLanes<T> part(scores.queries - query);
    part.store(correction + query, exponential(part.load(correction + query)));
  }

  const int64_t keys = scores.keys;
  for (int64_t query = 0; query < scores.queries; ++query) {
    T* row = scores.values[query];
    const T shift = shift_for(softmax.maximum[query]);
    const Factors factors(scores.dropout, query);
    Vector<T> sums{};
    for (int64_t key = 0; key < keys; key += lanes<T>) {
      const Vector<T> terms = exponential(load(row + key) - shift);
      store(row + key, terms * factors[key]);
      sums += terms;
    }
    softmax.sum[query] = (softmax.sum[query] * correction[query]) + sum_lanes<T>(sums);
  }
}

template <typename T>
void advance_softmax(const Scores<T>& scores, RunningSoftmax<T> softmax, T* correction) {
  auto advance = advance_softmax_with<T, NoDropout<T>>;
  if (scores.dropout.probability > 0) {
    advance = carries(scores) ? advance_softmax_with<T, DropoutRow<T, true>>
                              : advance_softmax_with<T, DropoutRow<T, false>>;
  }
  advance(scores, softmax, correction);
}

// A row's gradients sum to zero. What they do sum to is the error of the mean that they subtracted.
template <typename T>
void correct_mean(const T* probabilities, T* gradient, int64_t keys) {
  Vector<T> errors{};
  Vector<T> weights{};
  for (int64_t key = 0; key < keys; key += lanes<T>) {
    const FirstLanes<T> part(keys - key);
    errors += part.load(gradient + key);
    weights += part.load(probabilities + key);
  }
  const T weight = sum_lanes<T>(weights);
  const T error = weight > 0 ? sum_lanes<T>(errors) / weight : 0;
  for (int64_t key = 0; key < keys; key += lanes<T>)
    store(gradient + key, load(gradient + key) - (load(probabilities + key) * error));
}

template <typename T, typename Factors>
void softmax_gradient_with(const Scores<T>& scores, const T* maximum, const T* log_sum,
                           const T* out_dot_grad, Rows<T> gradients) {
  const T scale = scores.scale;
  for (int64_t query = 0; query < scores.queries; ++query) {
    T* row = scores.values[query];
    T* gradient = gradients[query];
    const T shift = maximum[query];
    const T rest = log_sum[query];
    const T mean = out_dot_grad[query];
    const Factors factors(scores.dropout, query);
    for_each_logit(scores, query, [&](int64_t key, Vector<T> logits) {
      const Vector<T> probabilities = exponential((logits - shift) - rest);
      const auto factor = factors[key];
      store(row + key, probabilities * factor);
      store(gradient + key, probabilities * (((load(gradient + key) * factor) - mean) * scale));
    });
    if (scores.corrects_mean) correct_mean(row, gradient, scores.keys);
    for (int64_t key = 0; scores.mask_fills && key < scores.keys; key += lanes<T>) {
      const Vector<T> entries = FirstLanes<T>(scores.keys - key).load(scores.mask[query] + key);
      store(gradient + key, entries != 0 ? Vector<T>{} : load(gradient + key));
    }
  }
}

template <typename T>
void softmax_gradient(const Scores<T>& scores, const T* maximum, const T* log_sum,
                      const T* out_dot_grad, Rows<T> gradients) {
  auto differentiate = softmax_gradient_with<T, NoDropout<T>>;
  if (scores.dropout.probability > 0) {
    differentiate = carries(scores) ? softmax_gradient_with<T, DropoutRow<T, true>>
                                    : softmax_gradient_with<T, DropoutRow<T, false>>;
  }
  differentiate(scores, maximum, log_sum, out_dot_grad, gradients);
}

template <typename T>
void scale_rows(Rows<T> matrix, const T* factors, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    T* values = matrix[row];
    const T factor = factors[row];
    for (int64_t at = 0; at < columns; at += lanes<T>) {
      const FirstLanes<T> part(columns - at);
      part.store(values + at, part.load(values + at) * factor);
    }
  }
}

// Whether `deviation`, applied to vectors, sets no bit for any element. It sets none for `filler`.
template <typename T, typename Deviation>
bool none_deviates(Rows<const T> matrix, int64_t rows, int64_t columns, T filler,
                   Deviation deviation) {
  const int64_t whole = columns / lanes<T> * lanes<T>;
  const FirstLanes<T> tail(columns - whole);
  const auto in_tail = lane_numbers<T>() < static_cast<T>(columns - whole);
  Bits found{};
  for (int64_t row = 0; row < rows; ++row) {
    const T* values = matrix[row];
    for (int64_t at = 0; at < whole; at += lanes<T>) found |= deviation(load(values + at));
    if (whole < columns)
      found |= deviation(in_tail ? tail.load(values + whole) : broadcast(filler));
  }
  return reduce_lanes<uint32_t>(found, [](Bits a, Bits b) { return a | b; }) == 0;
}

template <typename T>
bool all_finite(Rows<const T> matrix, int64_t rows, int64_t columns) {
  return none_deviates(matrix, rows, columns, T{0}, [](Vector<T> x) { return Bits((x * 0) + 0); });
}

template <typename T>
bool all_equal(Rows<const T> matrix, T value, int64_t rows, int64_t columns) {
  return none_deviates(matrix, rows, columns, value,
                       [value](Vector<T> x) { return Bits(x) ^ Bits(broadcast(value)); });
}

template <typename T>
constexpr AttentionKernels<T> kernels{advance_softmax<T>, softmax_gradient<T>, scale_rows<T>,
                                      all_finite<T>, all_equal<T>};

}  // namespace

template <>
AttentionKernels<float> kernels_for<AttentionKernels<float>, compiled_isa>() {
  return kernels<float>;
}

template <>
AttentionKernels<double> kernels_for<AttentionKernels<double>, compiled_isa>() {
  return kernels<double>;
}

}  // namespace graphopt::runtime
