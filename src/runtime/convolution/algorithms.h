// The ways to compute a convolution, for T float or double.
#pragma once

#include <cstdint>

#include "runtime/convolution/geometry.h"
#include "runtime/routine.h"

namespace graphopt::runtime {

// The order in which an algorithm's `run` takes its operands. An absent bias is null. Those
// that can pack the weight offer to, whether it is frozen or not.
namespace convolving {
enum : uint8_t { Source, Weight, Bias, Target };
}
namespace correlating {  // for a weight gradient
enum : uint8_t { Features, Image, GradWeight = 3 };
}

template <typename T>
RoutinePointer make_dense_convolution(const Geometry& geometry, Direction direction, int threads);
template <typename T>
RoutinePointer make_dense_weight_gradient(const Geometry& geometry, int threads);

template <typename T>
RoutinePointer make_depthwise_convolution(const Geometry& geometry, Direction direction,
                                          int threads);
template <typename T>
RoutinePointer make_depthwise_weight_gradient(const Geometry& geometry, int threads);

// For float only.
bool suits_winograd(const Geometry& geometry, Direction direction);
RoutinePointer make_winograd_convolution(const Geometry& geometry, Direction direction,
                                         int threads);
RoutinePointer make_winograd_weight_gradient(const Geometry& geometry, int threads);

}  // namespace graphopt::runtime
