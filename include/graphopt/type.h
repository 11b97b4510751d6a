#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/sym.h"

namespace graphopt {

/// Kernels compute with Bool to F64, and elementwise with float8. The rest are only moved, or left
/// to libtorch.
enum class DType : uint8_t {
  Bool,
  U8,
  I8,
  I16,
  I32,
  I64,
  F16,
  BF16,
  F32,
  F64,
  U16,
  U32,
  U64,
  C32,
  C64,
  C128,
  F8E4M3,
  F8E5M2,
};

inline bool is_float8(DType dtype) { return dtype >= DType::F8E4M3; }
inline bool is_native(DType dtype) { return dtype <= DType::F64 || is_float8(dtype); }
inline bool is_integer(DType dtype) { return dtype >= DType::U8 && dtype <= DType::I64; }
inline bool is_float(DType dtype) { return dtype >= DType::F16 && is_native(dtype); }
inline bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
/// Whether kernels only store it, and compute in f32.
inline bool is_narrow(DType dtype) { return is_half(dtype) || is_float8(dtype); }
int byte_size(DType dtype);

/// The short name, "f32".
std::string to_string(DType dtype);
/// PyTorch's name, "float32".
std::string_view torch_name(DType dtype);
/// Reads either name.
std::optional<DType> parse_dtype(std::string_view name);

/// PyTorch's promote_types, for native dtypes.
DType promote(DType a, DType b);

/// A tensor as eager PyTorch would lay it out. Strides and the offset count elements.
struct TensorType {
  DType dtype = DType::F32;
  Shape sizes;
  Shape strides;
  Sym offset;
  std::string device = "cpu";

  [[nodiscard]] int rank() const { return static_cast<int>(sizes.size()); }
  [[nodiscard]] Sym numel() const { return product(sizes); }
  [[nodiscard]] Sym bytes() const { return numel() * byte_size(dtype); }
  friend bool operator==(const TensorType&, const TensorType&) = default;
};

/// An op's results. An undefined tensor has no type.
using Types = std::vector<std::optional<TensorType>>;

/// Dims from the outermost in memory to the innermost.
using DimOrder = std::vector<int>;

DimOrder row_major(int rank);
DimOrder channels_last(int rank);
/// The order that `strides` have at the example sizes.
DimOrder memory_order(const Shape& sizes, const Shape& strides);

Shape dense_strides(const Shape& sizes, const DimOrder& order);
TensorType dense_type(DType dtype, const Shape& sizes, const DimOrder& order);
TensorType contiguous_type(DType dtype, const Shape& sizes);

/// Whether the two strides address the same elements: those of dims of size 1 do not count.
bool same_strides(const Shape& sizes, const Shape& a, const Shape& b);
/// Whether the elements fill their span without gaps or overlap, in the given or in some order.
bool is_dense(const TensorType& type, const DimOrder& order);
bool is_dense(const TensorType& type);

/// The strides that view `type` with other sizes, if there are any at the example sizes.
std::optional<Shape> view_strides(const TensorType& type, const Shape& sizes);

/// Whether dtype and sizes agree at the example sizes.
bool same_example_shape(const TensorType& a, const TensorType& b);

/// "f32[s0, 64]", followed by "{1, s0}" unless row-major, "+(8)" and "@cuda" where they apply.
std::string to_string(const TensorType& type);

}  // namespace graphopt
