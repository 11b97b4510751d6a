#include "ops/shapes.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "support/format.h"

namespace graphopt::ops {
namespace {

// TensorIterator's insertion sort, on example strides. A stride of 0 says nothing about order.
DimOrder iteration_order(const Shape& sizes, std::span<const TensorType> operands) {
  const int rank = static_cast<int>(sizes.size());
  const auto stride = [&](const TensorType& operand, int dim) -> int64_t {
    const int own = dim - (rank - operand.rank());
    if (own < 0 || operand.sizes[own].example() != sizes[dim].example()) return 0;
    return operand.strides[own].example();
  };
  const auto compare = [&](int a, int b) {
    for (const TensorType& operand : operands) {
      const int64_t first = stride(operand, a);
      const int64_t second = stride(operand, b);
      if (first == 0 || second == 0) continue;
      if (first != second) return first < second ? -1 : 1;
      if (sizes[a].example() > sizes[b].example()) return 1;
    }
    return 0;
  };
  DimOrder order = row_major(rank);
  std::ranges::reverse(order);
  for (int next = 1; next < rank; ++next) {
    int moving = next;
    for (int inner = next - 1; inner >= 0; --inner) {
      const int comparison = compare(order[inner], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[inner], order[std::exchange(moving, inner)]);
    }
  }
  std::ranges::reverse(order);
  return order;
}

// A lower kind of operand decides the dtype only if it is of a higher category.
std::optional<DType> combine_kinds(std::optional<DType> higher, std::optional<DType> lower) {
  if (!higher || !lower) return higher ? higher : lower;
  if (is_float(*higher)) return higher;
  return *higher == DType::Bool || is_float(*lower) ? promote(*higher, *lower) : *higher;
}

// Counts a negative bound from the end, and clamps it.
Sym slice_bound(const Call& call, const Arg& given, const Sym& absent, const Sym& size) {
  constexpr int64_t kBeyondAnySize = int64_t{1} << 61;
  if (given.is_none()) return absent;
  const Sym& bound = given.as<Sym>();
  if (bound.is_constant() && bound.constant_term() >= kBeyondAnySize) return size;
  if (bound.is_constant() && bound.constant_term() <= -kBeyondAnySize) return 0;
  const bool is_negative = bound.example() < 0;
  call.require(is_negative ? less(bound, 0) : less_equal(0, bound), "a bound to keep its sign");
  return is_negative ? max(bound + size, 0) : min(bound, size);
}

}  // namespace

Shape broadcast_sizes(const Call& call, const Shape& a, const Shape& b) {
  Shape sizes = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Sym& size = sizes[sizes.size() - shorter.size() + i];
    const Sym& other = shorter[i];
    if (size == other || other == 1) continue;
    if (size == 1) {
      size = other;
    } else if (size.example() == other.example()) {
      call.require(equal(size, other), "its operands' sizes to agree");
      if (other.is_constant()) size = other;
    } else if (size.example() == 1 || other.example() == 1) {
      call.require(equal(size.example() == 1 ? size : other, 1), "a broadcast size to be 1");
      if (size.example() == 1) size = other;
    } else {
      fail("sizes [{}] and [{}] do not broadcast", fmt::join(a, ", "), fmt::join(b, ", "));
    }
  }
  return sizes;
}

void require_same_sizes(const Call& call, const Shape& a, const Shape& b) {
  if (!std::ranges::equal(a, b, {}, &Sym::example, &Sym::example)) {
    fail("sizes [{}] and [{}] must agree", fmt::join(a, ", "), fmt::join(b, ", "));
  }
  for (size_t i = 0; i < a.size(); ++i)
    call.require(equal(a[i], b[i]), "its operands' sizes to agree");
}

void require_rank(const TensorType& type, int lowest, int highest) {
  if (type.rank() >= lowest && type.rank() <= highest) return;
  fail("expected a tensor of {} dims, but found {}",
       lowest == highest ? std::to_string(lowest) : fmt::format("{} to {}", lowest, highest), type);
}

void require_same_dtype(const TensorType& a, const TensorType& b) {
  if (a.dtype != b.dtype) fail("{} and {} must have one dtype", a, b);
}

void require_native(DType dtype) {
  if (!is_native(dtype)) fail<UnsupportedError>("kernels cannot compute with {}", dtype);
}

TensorType elementwise_type(DType dtype, const Shape& sizes, std::span<const TensorType> operands) {
  const int rank = static_cast<int>(sizes.size());
  const auto all_are_dense_in = [&](const DimOrder& order) {
    return std::ranges::all_of(operands, [&](const TensorType& operand) {
      return operand.sizes == sizes && is_dense(operand, order);
    });
  };
  if (all_are_dense_in(row_major(rank))) return contiguous_type(dtype, sizes);
  if (rank == 4 && all_are_dense_in(channels_last(rank))) {
    return dense_type(dtype, sizes, channels_last(rank));
  }
  return dense_type(dtype, sizes, iteration_order(sizes, operands));
}

TensorType elementwise_type(const TensorType& operand) {
  return elementwise_type(operand.dtype, operand.sizes, {&operand, 1});
}

DType result_dtype(std::span<const Arg> operands, std::optional<DType> of_reals) {
  std::array<std::optional<DType>, 3> kinds;  // tensors with dims, 0-dim tensors, numbers
  for (const Arg& operand : operands) {
    size_t kind = 2;
    DType dtype = DType::C64;
    if (operand.is<Value*>()) {
      const TensorType& type = operand.as<Value*>()->type();
      kind = type.rank() > 0 ? 0 : 1;
      dtype = type.dtype;
    } else if (operand.is<bool>()) {
      dtype = DType::Bool;
    } else if (operand.is<Sym>()) {
      dtype = DType::I64;
    } else if (operand.is<Real>()) {
      if (!of_reals) fail("expected a tensor, but found {}", operand);
      dtype = *of_reals;
    }
    require_native(dtype);
    kinds[kind] = promote(kinds[kind].value_or(dtype), dtype);
  }
  return combine_kinds(kinds[0], combine_kinds(kinds[1], kinds[2])).value_or(DType::F32);
}

DimOrder suggested_order(const TensorType& type) {
  const int rank = type.rank();
  if ((rank != 4 && rank != 5) || type.strides[1].example() == 0) return row_major(rank);
  DimOrder order = channels_last(rank);
  int64_t least = 0;
  for (const int dim : std::views::reverse(order)) {
    const int64_t size = type.sizes[dim].example();
    const int64_t stride = type.strides[dim].example();
    // A tensor that is N x 1 x 1 x 1 is both, and counts as row-major.
    if (size == 0 || stride < least || (dim == 0 && least == type.strides[1].example())) {
      return row_major(rank);
    }
    least = stride * size;
  }
  return order;
}

TensorType type_like(const TensorType& type, DType dtype, const Arg& memory_format) {
  const std::string format =
      memory_format.is_none() ? "preserve_format" : memory_format.as<Tag>().name;
  if (format == "contiguous_format") return contiguous_type(dtype, type.sizes);
  if (format.starts_with("channels_last")) {
    const int rank = format == "channels_last" ? 4 : 5;
    require_rank(type, rank, rank);
    return dense_type(dtype, type.sizes, channels_last(rank));
  }
  if (is_dense(type)) return {.dtype = dtype, .sizes = type.sizes, .strides = type.strides};
  return dense_type(dtype, type.sizes, iteration_order(type.sizes, {&type, 1}));
}

DType dtype_or(const Call& call, DType otherwise) {
  if (call.arg("layout").is<Tag>() && call.arg("layout").as<Tag>().name != "strided") {
    fail<UnsupportedError>("only strided tensors are supported");
  }
  return call.has("dtype") ? call.arg("dtype").as<DType>() : otherwise;
}

std::vector<int64_t> per_dim(const Call& call, std::string_view name, int dims) {
  std::vector<int64_t> values = call.integers(name);
  if (values.size() == 1) values.resize(dims, values[0]);
  if (std::ssize(values) != dims) fail("'{}' needs {} entries, not {}", name, dims, values.size());
  return values;
}

SliceRange slice_range(const Call& call, const Sym& size) {
  const Sym& step = call.sym("step");
  call.require(less(0, step), "a positive step");
  const Sym start = slice_bound(call, call.arg("start"), 0, size);
  const Sym end = slice_bound(call, call.arg("end"), size, size);
  const Sym span = max(end - start, 0);
  return {start, always(less_equal(span, step)) ? min(span, 1) : ceildiv(span, step), step};
}

Sym wrap_index(const Call& call, const Sym& index, const Sym& size) {
  Sym wrapped = index.example() < 0 ? index + size : index;
  call.require(less_equal(0, wrapped) && less(wrapped, size), "an index in range");
  return wrapped;
}

int first_normalized_dim(const Call& call) {
  const TensorType& input = call.type("input");
  const Shape sizes = call.syms("normalized_shape");
  if (sizes.empty() || std::ssize(sizes) > input.rank())
    fail("{} cannot be normalized over {} dims", input, sizes.size());
  const int first = input.rank() - static_cast<int>(sizes.size());
  require_same_sizes(call, part(input.sizes, first, input.rank()), sizes);
  for (const char* name : {"weight", "bias"}) {
    if (call.has(name)) require_same_sizes(call, call.type(name).sizes, sizes);
  }
  return first;
}

bool first_is_float(const Call& call) {
  return is_float(call.args().front().as<Value*>()->type().dtype);
}

}  // namespace graphopt::ops
