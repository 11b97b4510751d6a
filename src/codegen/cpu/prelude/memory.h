// Loads, stores, the dtypes that differ in memory, and checks of indices.
#pragma once

#include "codegen/cpu/prelude/vectors.h"
#include "support/float8.h"

namespace graphopt::generated {

template <class T, int W, class L, class F>
GRAPHOPT_INLINE Vec<T, W> gather(L lanes, F element) {
  Vec<T, W> value{};
  if constexpr (__is_same(L, AllLanes)) {
    // Unrolled, the lanes meet in registers and not in memory.
#pragma GCC unroll 16
    for (int lane = 0; lane < W; ++lane) value[lane] = element(lane);
  } else {
    for (int lane = 0; lane < lanes.count; ++lane) value[lane] = element(lane);
  }
  return value;
}

template <class V, class L, class F>
GRAPHOPT_INLINE void scatter(V value, L lanes, F address) {
  for (int lane = 0; lane < active<kLanes<V>>(lanes); ++lane) *address(lane) = value[lane];
}

template <class T>
GRAPHOPT_INLINE void fill(T* first, i64 count, T value) {
  for (i64 i = 0; i < count; ++i) first[i] = value;
}

template <int W, class T>
GRAPHOPT_INLINE Vec<T, W> load(const T* first, AllLanes /*lanes*/) {
  Vec<T, W> value;
  __builtin_memcpy(&value, first, sizeof value);
  return value;
}

template <class T, class V>
GRAPHOPT_INLINE void store(T* first, V value, AllLanes /*lanes*/) {
  __builtin_memcpy(first, &value, sizeof value);
}

template <int W, class T>
GRAPHOPT_INLINE Vec<T, W> load(const T* first, FirstLanes lanes) {
#ifdef GRAPHOPT_AVX512
  const u64 bytes = (u64{1} << (lanes.count * sizeof(T))) - 1;
  const auto* address = reinterpret_cast<const char*>(first);
  if constexpr (sizeof(T) * W == 64) {
    return bits_as<Vec<T, W>>(__builtin_ia32_loaddquqi512_mask(address, Vec<char, 64>{}, bytes));
  } else {
    const auto wide = __builtin_ia32_loaddquqi256_mask(address, Vec<char, 32>{}, bytes);
    return load<W>(reinterpret_cast<const T*>(&wide), AllLanes{});
  }
#else
#ifdef __AVX2__
  if constexpr (sizeof(T) * W == 32) {
    const auto words = iota<i32, 8>() < lanes.count * static_cast<i32>(sizeof(T) / 4);
    return bits_as<Vec<T, W>>(
        __builtin_ia32_maskloadd256(reinterpret_cast<const Vec<i32, 8>*>(first), words));
  }
#endif
  return gather<T, W>(lanes, [&](int lane) { return first[lane]; });
#endif
}

template <class T, class V>
GRAPHOPT_INLINE void store(T* first, V value, FirstLanes lanes) {
#ifdef GRAPHOPT_AVX512
  const u64 bytes = (u64{1} << (lanes.count * sizeof(T))) - 1;
  if constexpr (sizeof(V) == 64) {
    __builtin_ia32_storedquqi512_mask(reinterpret_cast<char*>(first), bits_as<Vec<char, 64>>(value),
                                      bytes);
  } else {
    Vec<char, 32> wide{};
    __builtin_memcpy(&wide, &value, sizeof value);
    __builtin_ia32_storedquqi256_mask(reinterpret_cast<char*>(first), wide, bytes);
  }
#else
  scatter(value, lanes, [&](int lane) { return first + lane; });
#endif
}

// to[column * pitch + row] = from[row * stride + column]
template <class T>
[[gnu::noinline]] void transpose(const T* from, i64 stride, i64 rows, i64 columns, T* to,
                                 i64 pitch) {
  constexpr int W = kVectorBytes / (sizeof(T) < 4 ? 4 : sizeof(T));
  using Lanes = Vec<Lane<decltype(Vec<T, W>{} < 0)>, W>;
  const auto pairs = iota<Lane<Lanes>, W>();
  const Lanes low = (pairs >> 1) + ((pairs & 1) * W);
  const i64 whole_columns = columns / W * W;
  i64 row = 0;
  for (; row + W <= rows; row += W) {
    for (i64 column = 0; column < whole_columns; column += W) {
      Vec<T, W> square[W];
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i)
        square[i] = load<W>(from + ((row + i) * stride) + column, AllLanes{});
      // A perfect shuffle of the rows, once for each bit of W.
      for (int bit = 1; bit < W; bit *= 2) {
        Vec<T, W> next[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i)
          next[i] = shuffle(square[i / 2], square[(i + W) / 2], i % 2 == 0 ? low : low + (W / 2));
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) square[i] = next[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < W; ++i) store(to + ((column + i) * pitch) + row, square[i], AllLanes{});
    }
  }
  for (i64 rest = whole_columns < columns ? 0 : row; rest < rows; ++rest) {
    for (i64 column = rest < row ? whole_columns : 0; column < columns; ++column)
      to[(column * pitch) + rest] = from[(rest * stride) + column];
  }
}

// Zero-extends, in one instruction where g++ would use four.
template <class V>
GRAPHOPT_INLINE Like<i32, V> widen(V value) {
#ifdef GRAPHOPT_AVX512
  if constexpr (kLanes<V> == 16 && sizeof(V) == 16) {
    return __builtin_ia32_pmovzxbd512_mask(bits_as<Vec<char, 16>>(value), Vec<i32, 16>{}, -1);
  } else if constexpr (kLanes<V> == 16) {
    return __builtin_ia32_pmovzxwd512_mask(bits_as<Vec<i16, 16>>(value), Vec<i32, 16>{}, -1);
  }
#endif
  return convert<i32>(value);
}

template <class V>
GRAPHOPT_INLINE auto from_bool(V byte) {
  return mask(widen(byte) != 0);
}
template <class M>
GRAPHOPT_INLINE auto to_bool(M condition) {
  return convert<u8>(condition & 1);
}

// to_bf16 and to_f16 take values that are rounded already.
template <class V>
GRAPHOPT_INLINE auto from_bf16(V half) {
  return bits_as<Like<f32, V>>(widen(half) << 16);
}
template <class V>
GRAPHOPT_INLINE auto to_bf16(V value) {
  return convert<u16>(bits_as<Like<u32, V>>(value) >> 16);
}
template <class V>
GRAPHOPT_INLINE V round_to_bf16(V value) {
  const auto bits = bits_as<Like<u32, V>>(value);
  const V nearest_even = bits_as<V>((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
  // NOLINTNEXTLINE(misc-redundant-expression): it tests for NaN.
  return value == value ? nearest_even : all<V>(__builtin_nanf(""));
}

template <class V>
GRAPHOPT_INLINE Like<f32, V> from_f16(V half) {
#ifdef GRAPHOPT_AVX512
  if constexpr (kLanes<V> == 16)
    return __builtin_ia32_vcvtph2ps512_mask(bits_as<Vec<i16, 16>>(half), Vec<f32, 16>{}, -1, 4);
#endif
#ifdef __F16C__
  if constexpr (kLanes<V> == 8) return __builtin_ia32_vcvtph2ps256(bits_as<Vec<i16, 8>>(half));
#endif
  return convert<f32>(bits_as<Like<_Float16, V>>(half));
}
template <class V>
GRAPHOPT_INLINE Like<u16, V> to_f16(V value) {
#ifdef GRAPHOPT_AVX512
  if constexpr (kLanes<V> == 16)
    return bits_as<Like<u16, V>>(__builtin_ia32_vcvtps2ph512_mask(value, 8, Vec<i16, 16>{}, -1));
#endif
#ifdef __F16C__
  if constexpr (kLanes<V> == 8) return bits_as<Like<u16, V>>(__builtin_ia32_vcvtps2ph256(value, 8));
#endif
  return bits_as<Like<u16, V>>(convert<_Float16>(value));
}
template <class V>
GRAPHOPT_INLINE V round_to_f16(V value) {
  return from_f16(to_f16(value));
}

#define GRAPHOPT_FLOAT8(name, M)                                         \
  template <class V>                                                     \
  GRAPHOPT_INLINE auto from_##name(V byte) {                             \
    return Float8<M>::decode<Like<f32, V>>(convert<u32>(widen(byte)));   \
  }                                                                      \
  template <class V>                                                     \
  GRAPHOPT_INLINE auto to_##name(V value) {                              \
    return convert<u8>(Float8<M>::encode<Like<u32, V>>(value));          \
  }                                                                      \
  template <class V>                                                     \
  GRAPHOPT_INLINE V round_to_##name(V value) {                           \
    return Float8<M>::decode<V>(Float8<M>::encode<Like<u32, V>>(value)); \
  }
GRAPHOPT_FLOAT8(f8e4m3, 3)
GRAPHOPT_FLOAT8(f8e5m2, 2)

template <class V>
GRAPHOPT_INLINE V wrap_index(V index, i64 size) {
  return index < 0 ? index + size : index;
}
template <class V>
GRAPHOPT_INLINE auto is_outside(V index, i64 size) {
  return mask(convert<u64>(index) >= static_cast<u64>(size));
}

template <class M, class V>
GRAPHOPT_INLINE i64 first_where(M condition, V value) {
  int lane = 0;
  while (condition[lane] == 0) ++lane;
  return value[lane];
}

[[gnu::cold]] inline bool fail(Fault* fault, const char* message) {
  *fault = {message, false, 0, 0};
  return false;
}
[[gnu::cold]] inline bool fail_index(Fault* fault, const char* message, i64 index, i64 size) {
  *fault = {message, true, index, size};
  return false;
}

}  // namespace graphopt::generated
