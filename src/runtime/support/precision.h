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

// The part of make_widened that is the same for every description. It edits the operands that need
// a copy, and then calls `make`.
RoutinePointer widen_operands(const std::vector<Operand*>& reads,
                              const std::vector<Operand*>& writes, int threads,
                              const std::function<RoutinePointer(bool in_f64)>& make);

// Calls make_f64(description, threads) if the first operand is f64, and otherwise make_f32.
// Operands of a narrower type reach that routine as dense copies with the same order of dims.
template <class Description, class Make>
RoutinePointer make_widened(Description description, int threads, Make* make_f32, Make* make_f64) {
  std::vector<Operand*> reads;
  std::vector<Operand*> writes;
  for_each_read(description, [&](Operand& operand) { reads.push_back(&operand); });
  for_each_written(description, [&](Operand& operand) { writes.push_back(&operand); });
  return widen_operands(reads, writes, threads, [&](bool in_f64) {
    return (in_f64 ? make_f64 : make_f32)(description, threads);
  });
}

}  // namespace graphopt::runtime
