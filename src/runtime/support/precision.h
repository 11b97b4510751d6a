// Gives routines that compute in f32 or f64 all four floating-point types.
#pragma once

#include <algorithm>
#include <cstddef>

#include "runtime/routine.h"

namespace graphopt::runtime {

constexpr bool is_f32(DLDataType dtype) { return dtype.code == kDLFloat && dtype.bits == 32; }
constexpr bool is_f64(DLDataType dtype) { return dtype.code == kDLFloat && dtype.bits == 64; }
constexpr bool is_f16(DLDataType dtype) { return dtype.code == kDLFloat && dtype.bits == 16; }
constexpr bool is_bf16(DLDataType dtype) { return dtype.code == kDLBfloat && dtype.bits == 16; }

inline bool is_empty(const Operand& operand) { return std::ranges::count(operand.sizes, 0) != 0; }

using MakeRoutine = RoutinePointer (*)(const RoutineSpec& spec);

// Makes the f64 routine if the first operand is f64, and otherwise the f32 one. Operands of a
// narrower type reach it as dense copies with the same order of dims. The last `results` operands
// are the written ones.
RoutinePointer make_widened(const RoutineSpec& spec, size_t results, MakeRoutine make_f32,
                            MakeRoutine make_f64);

}  // namespace graphopt::runtime
