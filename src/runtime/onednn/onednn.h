// Products and convolutions through oneDNN, which has kernels for half-precision instructions and
// narrow groups. Each `try_` function returns null where oneDNN has only its slow reference code.
#pragma once

#include "runtime/routine.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {

struct Geometry;
enum class Direction : uint8_t;

// With fewer multiply-adds than this, the cost of calling oneDNN outweighs any gain.
constexpr double least_onednn_work = 500'000;

// Whether this is a half type that the CPU multiplies without widening it.
bool has_half_instructions(DLDataType dtype);

// oneDNN gives wrong results if it gets fewer threads than it planned for. This runs `onednn` only
// when OpenMP is sure to supply them, and otherwise a routine from `make_own`.
RoutinePointer with_full_team(RoutinePointer onednn, const RoutineSpec& spec, MakeRoutine make_own);

RoutinePointer try_onednn_matmul(const RoutineSpec& spec);

// The operands are in the order of convolution/algorithms.h.
RoutinePointer try_onednn_convolution(const RoutineSpec& spec, const Geometry& geometry,
                                      Direction direction);
RoutinePointer try_onednn_weight_gradient(const RoutineSpec& spec, const Geometry& geometry);

}  // namespace graphopt::runtime
