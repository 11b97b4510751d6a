#include "ops/host_tensor.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "ir/dlpack_types.h"
#include "support/float8.h"
#include "support/format.h"

namespace graphopt {
namespace {

// It truncates, which is as good as rounding for making up inputs.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(double value)
      : bits(std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16) {}
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <int M>
struct ByteFloat {
  uint8_t bits = 0;

  ByteFloat() = default;
  explicit ByteFloat(double value)
      : bits(Float8<M>::template encode<uint32_t>(static_cast<float>(value))) {}
  explicit operator double() const { return Float8<M>::template decode<float>(uint32_t{bits}); }
};

// Calls `action` with a zero of the dtype.
template <class Action>
void with_element_type(DType dtype, const Action& action) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8:
      return action(uint8_t{});
    case DType::I8:
      return action(int8_t{});
    case DType::I16:
      return action(int16_t{});
    case DType::I32:
      return action(int32_t{});
    case DType::I64:
      return action(int64_t{});
    case DType::F16:
      return action(_Float16{});
    case DType::BF16:
      return action(BFloat16{});
    case DType::F32:
      return action(float{});
    case DType::F64:
      return action(double{});
    case DType::F8E4M3:
      return action(ByteFloat<3>{});
    case DType::F8E5M2:
      return action(ByteFloat<2>{});
    default:
      fail<UnsupportedError>("inputs and results of dtype {} cannot be verified", dtype);
  }
}

}  // namespace

HostTensor::HostTensor(const TensorType& type) {
  lay_out(type);
  allocate(0);
}

HostTensor::HostTensor(const DLTensor& layout, size_t storage_bytes) {
  lay_out(layout);
  allocate(storage_bytes);
}

HostTensor HostTensor::view(const TensorType& type) const {
  HostTensor view = *this;
  view.lay_out(type);
  return view;
}

HostTensor HostTensor::view(const DLTensor& layout) const {
  HostTensor view = *this;
  view.lay_out(layout);
  return view;
}

void HostTensor::lay_out(const TensorType& type) {
  dtype_ = type.dtype;
  sizes_.resize(type.sizes.size());
  strides_.resize(type.sizes.size());
  std::ranges::transform(type.sizes, sizes_.begin(), &Sym::example);
  std::ranges::transform(type.strides, strides_.begin(), &Sym::example);
  byte_offset_ = type.offset.example() * byte_size(dtype_);
}

void HostTensor::lay_out(const DLTensor& layout) {
  dtype_ = from_dlpack(layout.dtype).value();
  sizes_.assign(layout.shape, layout.shape + layout.ndim);
  strides_.assign(layout.strides, layout.strides + layout.ndim);
  byte_offset_ = static_cast<int64_t>(layout.byte_offset);
}

void HostTensor::allocate(size_t least_bytes) {
  int64_t span = 1;
  for (size_t dim = 0; dim < sizes_.size(); ++dim)
    span += std::max<int64_t>(sizes_[dim] - 1, 0) * strides_[dim];
  storage_ = std::make_shared<std::vector<std::byte>>(
      std::max<size_t>(byte_offset_ + span * byte_size(dtype_), least_bytes));
}

DLTensor HostTensor::dlpack() {
  return {storage(),     {kDLCPU, 0},     static_cast<int32_t>(sizes_.size()), to_dlpack(dtype_),
          sizes_.data(), strides_.data(), static_cast<uint64_t>(byte_offset_)};
}

std::vector<std::byte*> HostTensor::addresses() const {
  std::vector<std::byte*> addresses = {storage() + byte_offset_};
  for (size_t dim = 0; dim < sizes_.size(); ++dim) {
    const int64_t step = strides_[dim] * byte_size(dtype_);
    for (std::byte* first : std::exchange(addresses, {})) {
      for (int64_t i = 0; i < sizes_[dim]; ++i) addresses.push_back(first + i * step);
    }
  }
  return addresses;
}

std::vector<double> HostTensor::elements() const {
  std::vector<double> elements;
  with_element_type(dtype_, [&](auto element) {
    for (const std::byte* address : addresses()) {
      std::memcpy(static_cast<void*>(&element), address, sizeof element);
      elements.push_back(static_cast<double>(element));
    }
  });
  return elements;
}

void HostTensor::assign(const std::vector<double>& elements) {
  with_element_type(dtype_, [&](auto element) {
    auto next = elements.begin();
    for (std::byte* address : addresses()) {
      element = static_cast<decltype(element)>(*next++);
      std::memcpy(address, &element, sizeof element);
    }
  });
}

}  // namespace graphopt
