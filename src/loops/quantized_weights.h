// Recognizes a matrix of weights that is computed from narrower ones, however the model spells it.
#pragma once

#include <optional>

#include "loops/loop_program.h"

namespace graphopt {

// weight = (codes - zero) * scale + offset. Each is written in the variables of the matrix, and the
// last three may be null. Those are f32, and are equal throughout each group of rows.
struct QuantizedWeights {
  Expr codes;  // i8 or u8; or a load of bf16 or f16, without the rest
  Expr zero, scale, offset;
  int64_t group = 0;  // all the rows, or a multiple of 8 that divides them
};

// `element` is written in the variables axes(sizes). Roundings to half precision are left out.
std::optional<QuantizedWeights> as_quantized(const Expr& element, const Shape& sizes);

}  // namespace graphopt
