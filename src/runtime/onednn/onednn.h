// Products and convolutions through oneDNN, which has kernels for half-precision instructions and
// narrow groups. Each `try_` function returns null where oneDNN has only its slow reference code.
#pragma once

#include <functional>

#include "runtime/routine.h"

namespace graphopt::runtime {

struct Convolving;
struct Correlating;

// With fewer multiply-adds than this, the cost of calling oneDNN outweighs any gain.
constexpr double least_onednn_work = 500'000;

// Whether this is a half type that the CPU multiplies without widening it.
bool has_half_instructions(DLDataType dtype);
// Whether it does so with AMX, for which only oneDNN has kernels.
bool has_matrix_instructions(DLDataType dtype);

// oneDNN gives wrong results if it gets fewer threads than it planned for. This runs `onednn` only
// when OpenMP is sure to supply them, and otherwise a routine from `make_own`.
RoutinePointer with_full_team(RoutinePointer onednn,
                              const std::function<RoutinePointer()>& make_own);

RoutinePointer try_onednn_matmul(const Routines::Matmul& matmul, int threads);
RoutinePointer try_onednn_convolution(const Convolving& problem, int threads);
RoutinePointer try_onednn_weight_gradient(const Correlating& problem, int threads);

}  // namespace graphopt::runtime
