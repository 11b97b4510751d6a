// Gives routines that compute in f32 or f64 all four floating-point types.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "runtime/routine.h"

namespace graphopt::runtime {

constexpr bool is_f32(DLDataType dtype) { return dtype.code == kDLFloat && dtype.bits == 32; }
constexpr bool is_f64(DLDataType dtype) { return dtype.code == kDLFloat && dtype.bits == 64; }
constexpr bool is_f16(DLDataType dtype) { return dtype.code == kDLFloat && dtype.bits == 16; }
constexpr bool is_bf16(DLDataType dtype) { return dtype.code == kDLBfloat && dtype.bits == 16; }

inline bool is_empty(const Operand& operand) { return std::ranges::count(operand.sizes, 0) != 0; }

inline constexpr DLDataType kF32{kDLFloat, 32, 1};
inline constexpr DLDataType kF64{kDLFloat, 64, 1};
inline constexpr DLDataType kBf16{kDLBfloat, 16, 1};

inline bool multiplies_bf16(const Routines::Matmul& matmul) {
  return is_bf16(matmul.a.dtype) || is_bf16(matmul.b.dtype);
}

struct Conversions {
  std::vector<Operand*> reads, writes;
  DLDataType type;
  size_t rounded = 0;  // how many of the first reads are rounded to bf16, even if they stay f32
  std::vector<const Operand*> untouched;
};

// Gives the operands that need a copy the type of that, and then calls `make`. The result makes the
// copies around the routine that it gets, or is null if that is.
RoutinePointer convert_operands(const Conversions& conversions, int threads,
                                const std::function<RoutinePointer()>& make);

// Calls make_f64(description, threads) if the first operand is f64, and otherwise make_f32.
// Operands of a narrower type reach that routine as dense copies with the same order of dims.
template <class Description, class Make>
RoutinePointer make_widened(Description description, int threads, Make* make_f32, Make* make_f64) {
  Conversions all{};
  for_each_read(description, [&](Operand& operand) { all.reads.push_back(&operand); });
  for_each_written(description, [&](Operand& operand) { all.writes.push_back(&operand); });
  const bool in_f64 = is_f64(all.reads.at(0)->dtype);
  all.type = in_f64 ? kF64 : kF32;
  return convert_operands(all, threads,
                          [&] { return (in_f64 ? make_f64 : make_f32)(description, threads); });
}

}  // namespace graphopt::runtime
