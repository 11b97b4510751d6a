#include "graphopt/type.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::string_view torch_name;
  int bytes;
};

constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", "bool", 1},
    {"u8", "uint8", 1},
    {"i8", "int8", 1},
    {"i16", "int16", 2},
    {"i32", "int32", 4},
    {"i64", "int64", 8},
    {"f16", "float16", 2},
    {"bf16", "bfloat16", 2},
    {"f32", "float32", 4},
    {"f64", "float64", 8},
    {"u16", "uint16", 2},
    {"u32", "uint32", 4},
    {"u64", "uint64", 8},
    {"c32", "complex32", 4},
    {"c64", "complex64", 8},
    {"c128", "complex128", 16},
    {"f8e4m3", "float8_e4m3fn", 1},
    {"f8e5m2", "float8_e5m2", 1},
});

const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

}  // namespace

int byte_size(DType dtype) { return info(dtype).bytes; }
std::string to_string(DType dtype) { return std::string(info(dtype).name); }
std::string_view torch_name(DType dtype) { return info(dtype).torch_name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name || kDTypes[i].torch_name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

DType promote(DType a, DType b) {
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  if (low == DType::F16 && high == DType::BF16) return DType::F32;
  return high;
}

DimOrder row_major(int rank) {
  DimOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

DimOrder channels_last(int rank) {
  DimOrder order = row_major(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

DimOrder memory_order(const Shape& sizes, const Shape& strides) {
  DimOrder order = row_major(static_cast<int>(sizes.size()));
  // Of two dims with one stride, the one of size 1 is the inner.
  std::ranges::stable_sort(order, std::greater(), [&](int dim) {
    return std::pair(strides[dim].example(), sizes[dim] != 1);
  });
  return order;
}

Shape dense_strides(const Shape& sizes, const DimOrder& order) {
  Shape strides(sizes.size());
  Sym stride = 1;
  for (const int dim : std::views::reverse(order)) {
    strides[dim] = stride;
    if (sizes[dim] != 0) stride = stride * sizes[dim];
  }
  return strides;
}

TensorType dense_type(DType dtype, const Shape& sizes, const DimOrder& order) {
  return {.dtype = dtype, .sizes = sizes, .strides = dense_strides(sizes, order)};
}

TensorType contiguous_type(DType dtype, const Shape& sizes) {
  return dense_type(dtype, sizes, row_major(static_cast<int>(sizes.size())));
}

bool same_strides(const Shape& sizes, const Shape& a, const Shape& b) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return true;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1 && a[dim] != b[dim]) return false;
  }
  return true;
}

bool is_dense(const TensorType& type, const DimOrder& order) {
  return same_strides(type.sizes, type.strides, dense_strides(type.sizes, order));
}

bool is_dense(const TensorType& type) {
  return is_dense(type, memory_order(type.sizes, type.strides));
}

std::optional<Shape> view_strides(const TensorType& type, const Shape& sizes) {
  const int rank = static_cast<int>(sizes.size());
  if (type.rank() == 0 || type.numel().example() == 0) {
    return sizes == type.sizes ? type.strides : dense_strides(sizes, row_major(rank));
  }
  // The old dims fall into runs that are contiguous, and no new dim may span two runs.
  Shape strides(rank);
  int next = rank - 1;
  Sym unit = type.strides.back();
  int64_t run = 1;
  for (int dim = type.rank() - 1; dim >= 0; --dim) {
    run *= type.sizes[dim].example();
    if (dim > 0 && (type.sizes[dim - 1].example() == 1 ||
                    type.strides[dim - 1].example() == run * unit.example())) {
      continue;
    }
    Sym covered = 1;
    for (; next >= 0 && (covered.example() < run || sizes[next].example() == 1); --next) {
      strides[next] = covered * unit;
      covered = covered * sizes[next];
    }
    if (covered.example() != run) return std::nullopt;
    if (dim > 0) unit = type.strides[dim - 1];
    run = 1;
  }
  return next < 0 ? std::optional(strides) : std::nullopt;
}

bool same_example_shape(const TensorType& a, const TensorType& b) {
  return a.dtype == b.dtype &&
         std::ranges::equal(a.sizes, b.sizes, {}, &Sym::example, &Sym::example);
}

std::string to_string(const TensorType& type) {
  std::string text = fmt::format("{}[{}]", type.dtype, fmt::join(type.sizes, ", "));
  if (type.strides != dense_strides(type.sizes, row_major(type.rank()))) {
    text += fmt::format("{{{}}}", fmt::join(type.strides, ", "));
  }
  if (type.offset != 0) text += fmt::format("+({})", type.offset);
  if (type.device != "cpu") text += "@" + quote(type.device);
  return text;
}

}  // namespace graphopt
