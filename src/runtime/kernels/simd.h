// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>

#include "runtime/isa.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Loops over the registers of a tile must vanish, or the tile lives in memory.
#define GRAPHOPT_UNROLL _Pragma("GCC unroll 16")

namespace graphopt::runtime {
namespace {  // each instruction set needs its own copy

inline constexpr Isa compiled_isa = Isa::GRAPHOPT_ISA;
inline constexpr int vector_bytes =
    compiled_isa >= Isa::Avx512 ? 64 : 16 << static_cast<int>(compiled_isa);
#ifdef __aarch64__
inline constexpr int vector_registers = 32;
#else
inline constexpr int vector_registers = compiled_isa >= Isa::Avx512 ? 32 : 16;
#endif

template <typename T, int Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};

template <typename T>
inline constexpr int lanes = vector_bytes / sizeof(T);

template <typename T>
using Vector = typename VectorOf<T, lanes<T>>::Type;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename T>
Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

template <typename T>
Vector<T> lane_numbers() {
  Vector<T> numbers{};
  GRAPHOPT_UNROLL
  for (int lane = 0; lane < lanes<T>; ++lane) numbers[lane] = static_cast<T>(lane);
  return numbers;
}

template <typename T>
Vector<T> load(const T* from) {
  Vector<T> vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename T>
void store(T* to, Vector<T> vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Stops the optimizer from deriving a loop's addresses in some dearer way.
template <typename T>
[[gnu::always_inline]] inline void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

template <typename T>
struct AllLanes {
  static Vector<T> load(const T* from) { return runtime::load(from); }
  static void store(T* to, Vector<T> vector) { runtime::store(to, vector); }
};

// Accesses the first lanes of a vector, and no memory beyond them. The rest load as zero.
template <typename T>
class FirstLanes {
 public:
#if defined(__AVX512F__)
  explicit FirstLanes(int64_t count) : mask_((1U << words(count)) - 1) {}
  Vector<T> load(const T* from) const { return Vector<T>(_mm512_maskz_loadu_ps(mask_, from)); }
  void store(T* to, Vector<T> vector) const { _mm512_mask_storeu_ps(to, mask_, __m512(vector)); }

 private:
  __mmask16 mask_;
#elif defined(__AVX2__)
  explicit FirstLanes(int64_t count)
      : mask_(__m256i(lane_numbers<float>() < static_cast<float>(words(count)))),
        whole_(count >= lanes<T>) {}
  Vector<T> load(const T* from) const {
    return Vector<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask_));
  }
  void store(T* to, Vector<T> vector) const {
    // A masked store is microcoded on AMD processors without AVX-512.
    if (whole_) {
      runtime::store(to, vector);
    } else {
      _mm256_maskstore_ps(reinterpret_cast<float*>(to), mask_, __m256(vector));
    }
  }

 private:
  __m256i mask_;
  bool whole_;
#else
  explicit FirstLanes(int64_t count) : count_(count) {}
  Vector<T> load(const T* from) const {
    if (count_ >= lanes<T>) return runtime::load(from);
    Vector<T> vector{};
    for (int lane = 0; lane < count_; ++lane) vector[lane] = from[lane];
    return vector;
  }
  void store(T* to, Vector<T> vector) const {
    if (count_ >= lanes<T>) return runtime::store(to, vector);
    for (int lane = 0; lane < count_; ++lane) to[lane] = vector[lane];
  }

 private:
  int64_t count_;
#endif

  static int64_t words(int64_t count) { return smaller(count, lanes<T>) * int64_t{sizeof(T) / 4}; }
};

template <int... Values>
struct Sequence {};

template <int Count, int... Values>
constexpr auto sequence() {
  if constexpr (Count == 0) {
    return Sequence<Values...>{};
  } else {
    return sequence<Count - 1, Count - 1, Values...>();
  }
}

// Combines all lanes, pairwise.
template <typename T, int Distance = lanes<T> / 2, typename Combine>
T reduce_lanes(Vector<T> vector, Combine combine) {
  if constexpr (Distance == 0) {
    return vector[0];
  } else {
    const Vector<T> partner = [&]<int... Lane>(Sequence<Lane...>) {
      return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
    }(sequence<lanes<T>>());
    return reduce_lanes<T, Distance / 2>(combine(vector, partner), combine);
  }
}

template <typename T>
T sum_lanes(Vector<T> vector) {
  return reduce_lanes<T>(vector, [](Vector<T> a, Vector<T> b) { return a + b; });
}

// Calls body.operator()<count>(), for a count from 1 to Limit.
template <int Limit, typename Body>
[[gnu::always_inline]] inline void with_constant(int64_t count, const Body& body) {
  if constexpr (Limit > 1) {
    if (count < Limit) return with_constant<Limit - 1>(count, body);
  }
  body.template operator()<Limit>();
}

}  // namespace
}  // namespace graphopt::runtime
