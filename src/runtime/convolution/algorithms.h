// The ways to compute a convolution, for T float or double.
#pragma once

#include <cstdint>
#include <tuple>

#include "runtime/convolution/geometry.h"
#include "runtime/routine.h"

namespace graphopt::runtime {

// The slots in which the algorithms take their operands. An absent bias is null.
namespace convolving {
enum : uint8_t { Source, Weight, Bias, Target };
}
namespace correlating {
enum : uint8_t { Features, Image, GradWeight };
}

// A convolution or an input gradient, plain or transposed. Its operands have the slots of
// `convolving`.
struct Convolving {
  Operand source, weight, bias, target;
  Routines::Window window;
  Direction direction;

  static auto reads(auto& d) { return std::tie(d.source, d.weight, d.bias); }
  static auto writes(auto& d) { return std::tie(d.target); }

  [[nodiscard]] Geometry geometry() const {
    return direction == Direction::ToFeatures ? Geometry(window, source, weight, target)
                                              : Geometry(window, target, weight, source);
  }
};

// A weight gradient, plain or transposed. Its operands have the slots of `correlating`.
struct Correlating {
  Operand features, image, grad_weight;
  Routines::Window window;

  static auto reads(auto& d) { return std::tie(d.features, d.image); }
  static auto writes(auto& d) { return std::tie(d.grad_weight); }

  [[nodiscard]] Geometry geometry() const { return {window, image, grad_weight, features}; }
};

// An algorithm that can pack the weight always offers to. convolution.cpp accepts only if the
// weight is frozen.

template <typename T>
RoutinePointer make_dense_convolution(const Geometry& geometry, Direction direction, int threads);
template <typename T>
RoutinePointer make_dense_weight_gradient(const Geometry& geometry, int threads);

template <typename T>
RoutinePointer make_depthwise_convolution(const Geometry& geometry, Direction direction,
                                          int threads);
template <typename T>
RoutinePointer make_depthwise_weight_gradient(const Geometry& geometry, int threads);

// Null unless it is depthwise, in f32 or bf16, with a usual window.
RoutinePointer try_depthwise_lines(Convolving problem, int threads);
RoutinePointer try_depthwise_lines(Correlating problem, int threads);

// For float only.
bool suits_winograd(const Geometry& geometry, Direction direction);
RoutinePointer make_winograd_convolution(const Geometry& geometry, Direction direction,
                                         int threads);
RoutinePointer make_winograd_weight_gradient(const Geometry& geometry, int threads);

}  // namespace graphopt::runtime
