// What an expression's loads say about its cost and about the order in which to walk it.
#pragma once

#include <optional>

#include "loops/loop_program.h"

namespace graphopt {

// In each of these, `element` is written in the variables axes(sizes).

struct ElementCost {
  int arithmetic = 0;  // see PrimitiveInfo
  int nodes = 0;
  int streams = 0;  // distinct loads that touch about as many elements as the loop has
};
ElementCost cost_of(const Expr& element, const Shape& sizes);

// The tensor that `element` reads, if it does nothing else and strides can describe it.
std::optional<Strided> as_strided_load(const Expr& element, const Shape& sizes);

// The order of dims in which most of the loaded bytes are sequential.
DimOrder preferred_order(const Expr& element, const Shape& sizes, const DimOrder& fallback);

// The elements from a tensor's first to its last.
Sym storage_span(const TensorType& type);
// Whether two indices could be one element, at the example sizes.
bool may_overlap(const TensorType& type);

// Splits axes that are used as a quotient and a remainder, which makes their indices affine.
void split_divided_axes(Computation& computation);

}  // namespace graphopt
