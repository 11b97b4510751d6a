// PyTorch's rules for sizes, strides and dtypes that many ops share.
#pragma once

#include <span>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::ops {

Shape broadcast_sizes(const Call& call, const Shape& a, const Shape& b);
void require_same_sizes(const Call& call, const Shape& a, const Shape& b);
void require_rank(const TensorType& type, int lowest, int highest);
void require_same_dtype(const TensorType& a, const TensorType& b);
// Throws an UnsupportedError, which leaves the call to libtorch.
void require_native(DType dtype);

// The result of an elementwise op: dense, in the order that its operands suggest.
TensorType elementwise_type(DType dtype, const Shape& sizes, std::span<const TensorType> operands);
// The same for one operand.
TensorType elementwise_type(const TensorType& operand);
// PyTorch's result_type. Real numbers among the operands need the graph's default dtype.
DType result_dtype(std::span<const Arg> operands, std::optional<DType> of_reals = std::nullopt);

// PyTorch's suggest_memory_format.
DimOrder suggested_order(const TensorType& type);
// What empty_like gives for a memory_format argument, or for None.
TensorType type_like(const TensorType& type, DType dtype, const Arg& memory_format);
// The call's "dtype", if it has one.
DType dtype_or(const Call& call, DType otherwise);
// A list argument with one entry per spatial dim, for which a single entry may stand.
std::vector<int64_t> per_dim(const Call& call, std::string_view name, int dims);

template <class T>
std::vector<T> replaced(std::vector<T> values, int at, T value) {
  if (!values.empty()) values[at] = std::move(value);
  return values;
}

template <class T>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

// Elements [begin, end).
template <class T>
std::vector<T> part(const std::vector<T>& values, size_t begin, size_t end) {
  return {values.begin() + begin, values.begin() + end};
}

// A slice's bounds, clamped as Python clamps them.
struct SliceRange {
  Sym start;
  Sym length;
  Sym step;
};
SliceRange slice_range(const Call& call, const Sym& size);
// `index` counted from the front, and required to be below `size`.
Sym wrap_index(const Call& call, const Sym& index, const Sym& size);

// Checks a layer norm's "normalized_shape" and parameters against its "input".
int first_normalized_dim(const Call& call);

// Whether the call's first operand is floating-point; for Op::covers.
bool first_is_float(const Call& call);

}  // namespace graphopt::ops
