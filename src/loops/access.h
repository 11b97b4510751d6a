// What an expression's loads say about its cost and about the order in which to walk it.
#pragma once

#include <optional>

#include "loops/loop_program.h"

namespace graphopt {

// In each of these, `element` is written in the variables axes(sizes).

struct ElementCost {
  int arithmetic = 0;  // in the unit of PrimitiveInfo::cost
  int nodes = 0;       // of the expression
  int streams = 0;     // distinct loads that touch about as many elements as the loop has
};
ElementCost cost_of(const Expr& element, const Shape& sizes);

// The tensor that `element` reads, if it does nothing else and strides can describe it.
std::optional<Strided> as_strided_load(const Expr& element, const Shape& sizes);

// The order of dims in which most of the loaded bytes are sequential.
DimOrder preferred_order(const Expr& element, const Shape& sizes, const DimOrder& fallback);

// How many elements of storage lie from a tensor's first element to its last, gaps included.
Sym storage_span(const TensorType& type);
// Whether two indices could address the same element, at the example sizes.
bool may_overlap(const TensorType& type);

// Where the indices use an axis as i // n and i % n, splits it into two axes, which removes the
// division.
void split_divided_axes(Computation& computation);

}  // namespace graphopt
