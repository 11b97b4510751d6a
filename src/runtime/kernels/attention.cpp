// What attention does between its products.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {

using Bits = Vector<uint32_t>;

template <typename T>
constexpr T infinity = static_cast<T>(__builtin_inf());

// Within about an ulp, for x < 88. Results too small to be normal numbers are zero.
[[gnu::always_inline]] inline Vector<float> exponential(Vector<float> x) {
  constexpr float lowest = -87.3F;
  constexpr float log2_e = 1.44269504F;
  constexpr float ln2_high = 0.693359375F;
  constexpr float ln2_low = -2.12194440e-4F;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float rounder = 0x1.8p23F + 127;

  const auto vanishes = x < lowest;
  x = vanishes ? Vector<float>{} : x;
  const Vector<float> rounded = (x * log2_e) + rounder;
  const Vector<float> n = rounded - rounder;
  const Vector<float> r = x - (n * ln2_high) - (n * ln2_low);
  constexpr float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  Vector<float> series = broadcast(1.0F / 5040);
  GRAPHOPT_UNROLL
  for (const float coefficient : taylor) series = (series * r) + coefficient;
  return vanishes ? Vector<float>{} : series * Vector<float>(Bits(rounded) << 23);
}

Vector<double> exponential(Vector<double> x) {
  for (int lane = 0; lane < lanes<double>; ++lane) x[lane] = __builtin_exp(x[lane]);
  return x;
}

// Calls body(key, logits) for each vector of a query's row. Keys it cannot see have logit -inf.
template <typename T, typename Body>
[[gnu::always_inline]] inline void for_each_logit(const Scores<T>& scores, int64_t query,
                                                  const Body& body) {
  const T* row = scores.values[query];
  const T* mask = scores.mask.data != nullptr ? scores.mask[query] : nullptr;
  const T scale = scores.scale;
  const int64_t keys = scores.keys;
  const int64_t seen = smaller(keys, scores.first_query_sees + query);
  int64_t key = 0;
  for (; key + lanes<T> <= seen; key += lanes<T>) {
    const Vector<T> scaled = load(row + key) * scale;
    body(key, mask != nullptr ? scaled + load(mask + key) : scaled);
  }
  for (; key < keys; key += lanes<T>) {
    Vector<T> logits = load(row + key) * scale;
    if (mask != nullptr) logits += FirstLanes<T>(keys - key).load(mask + key);
    body(key, lane_numbers<T>() < static_cast<T>(seen - key) ? logits : broadcast(-infinity<T>));
  }
}

template <typename T>
void advance_softmax(const Scores<T>& scores, RunningSoftmax<T> softmax, T* correction) {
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
    Vector<T> sums{};
    for (int64_t key = 0; key < keys; key += lanes<T>) {
      const Vector<T> terms = exponential(load(row + key) - shift);
      store(row + key, terms);
      sums += terms;
    }
    softmax.sum[query] = (softmax.sum[query] * correction[query]) + sum_lanes<T>(sums);
  }
}

template <typename T>
void softmax_gradient(const Scores<T>& scores, const T* logsumexp, const T* out_dot_grad,
                      Rows<T> gradients) {
  const T scale = scores.scale;
  for (int64_t query = 0; query < scores.queries; ++query) {
    T* row = scores.values[query];
    T* gradient = gradients[query];
    const T shift = logsumexp[query];
    const T mean = out_dot_grad[query];
    for_each_logit(scores, query, [&](int64_t key, Vector<T> logits) {
      const Vector<T> probabilities = exponential(logits - shift);
      store(row + key, probabilities);
      store(gradient + key, probabilities * ((load(gradient + key) - mean) * scale));
    });
  }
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
