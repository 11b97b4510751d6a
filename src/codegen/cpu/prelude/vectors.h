// Vectors for generated kernels, on the compiler's vector extensions. A vector of one lane is a
// plain scalar, and every function takes both. A bool is an i32 of all ones or all zeros.
#pragma once

#include "codegen/prelude/integers.h"

namespace graphopt::generated {

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define GRAPHOPT_AVX512
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int W>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * W)]] = T;
};
template <class T>
struct VectorOf<T, 1> {
  using Type = T;
};
template <class T, int W>
using Vec = typename VectorOf<T, W>::Type;

template <class V>
concept IsVector = requires(V v) { v[0]; };
template <class V>
auto first_lane(V v) {
  if constexpr (IsVector<V>) {
    return v[0];
  } else {
    return v;
  }
}
template <class V>
using Lane = decltype(first_lane(V{}));
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);  // NOLINT(bugprone-sizeof-expression)
// As many lanes as V has, of type T.
template <class T, class V>
using Like = Vec<T, kLanes<V>>;
template <class V>
constexpr bool kIsFloat = static_cast<Lane<V>>(0.5) != 0;

// The lanes of a loop's last step may not all be in use.
struct AllLanes {};
struct FirstLanes {
  int count;
};
template <int W>
GRAPHOPT_INLINE int active(AllLanes /*lanes*/) {
  return W;
}
template <int W>
GRAPHOPT_INLINE int active(FirstLanes lanes) {
  return lanes.count;
}

template <int W, class T>
GRAPHOPT_INLINE Vec<T, W> splat(T value) {
  return value - Vec<T, W>{};
}
template <class V>
GRAPHOPT_INLINE V all(Lane<V> value) {
  return value - V{};
}

template <class To, class From>
GRAPHOPT_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T, int W>
GRAPHOPT_INLINE Vec<T, W> iota() {
  constexpr Vec<T, 16> kNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Vec<T, W> first;
  __builtin_memcpy(&first, &kNumbers, sizeof first);
  return first;
}

// Compares with lane numbers as `distance` does.
GRAPHOPT_INLINE i32 lane_distance(i64 distance) {
  return static_cast<i32>(lesser(greater(distance, -64), 64));
}

template <class T, class V>
GRAPHOPT_INLINE Like<T, V> convert(V value) {
  if constexpr (kIsFloat<V> && !kIsFloat<T> && sizeof(T) < 4) {
    return convert<T>(convert<i32>(value));  // so that it wraps around
  } else if constexpr (IsVector<V>) {
    return __builtin_convertvector(value, Like<T, V>);
  } else {
    return static_cast<T>(value);
  }
}

template <class V>
GRAPHOPT_INLINE auto mask(V comparison) {
  if constexpr (IsVector<V>) {
    return convert<i32>(comparison);
  } else {
    return -static_cast<i32>(comparison);
  }
}

template <class M, class V>
GRAPHOPT_INLINE V select(M condition, V if_true, V if_false) {
  if constexpr (IsVector<M>) {
    return convert<Lane<decltype(if_true < if_false)>>(condition) ? if_true : if_false;
  } else {
    return condition ? if_true : if_false;
  }
}

// Each lane is the one that `numbers` names, of `a` followed by `b`.
template <class V, class N>
GRAPHOPT_INLINE V shuffle(V a, V b, N numbers) {
#ifdef __clang__
  V result;
  for (int lane = 0; lane < kLanes<V>; ++lane)
    result[lane] = (numbers[lane] < kLanes<V> ? a : b)[numbers[lane] % kLanes<V>];
  return result;
#else
  return __builtin_shuffle(a, b, numbers);
#endif
}

template <class V, class F>
GRAPHOPT_INLINE V lanewise(V a, V b, F function) {
  if constexpr (IsVector<V>) {
    for (int lane = 0; lane < kLanes<V>; ++lane) a[lane] = function(a[lane], b[lane]);
    return a;
  } else {
    return function(a, b);
  }
}

template <class V>
struct Halves {
  Vec<Lane<V>, kLanes<V> / 2> low, high;
};

template <class V, class F>
GRAPHOPT_INLINE Lane<V> reduce_lanes(V value, F combine) {
  if constexpr (IsVector<V>) {
    const auto halves = bits_as<Halves<V>>(value);
    return reduce_lanes(combine(halves.low, halves.high), combine);
  } else {
    return value;
  }
}

template <class V>
GRAPHOPT_INLINE V pad_lanes(V value, Lane<V> /*padding*/, AllLanes /*lanes*/) {
  return value;
}
template <class V>
GRAPHOPT_INLINE V pad_lanes(V value, Lane<V> padding, FirstLanes lanes) {
  return select(mask(iota<i32, kLanes<V>>() < lanes.count), value, all<V>(padding));
}

template <class M, class L = AllLanes>
GRAPHOPT_INLINE bool any(M condition, L lanes = {}) {
  return reduce_lanes(pad_lanes(condition, 0, lanes), [](auto a, auto b) { return a | b; }) != 0;
}

// Sums single-precision numbers with an error that does not grow with their count.
template <int W>
class LongSum {
 public:
  GRAPHOPT_INLINE void add(Vec<f32, W> value) {
    recent_ += value;
    if (++count_ < 64) return;
    earlier_ += reduce_lanes(recent_, [](auto a, auto b) { return a + b; });
    recent_ = Vec<f32, W>{};
    count_ = 0;
  }
  [[nodiscard]] GRAPHOPT_INLINE f32 total() const {
    return static_cast<f32>(earlier_ + reduce_lanes(recent_, [](auto a, auto b) { return a + b; }));
  }

 private:
  Vec<f32, W> recent_{};
  f64 earlier_ = 0;
  int count_ = 0;
};

}  // namespace graphopt::generated
