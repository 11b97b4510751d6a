// The tensors that run.h takes and returns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "graphopt/abi.h"

namespace graphopt::run {

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, graphopt_status status = GRAPHOPT_BAD_ARGUMENT)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] graphopt_status status() const { return status_; }

 private:
  graphopt_status status_;
};

using Sizes = std::vector<int64_t>;

template <class T>
constexpr DLDataType dtype_of() {
  static_assert(std::is_arithmetic_v<T>);
  uint8_t code = std::is_signed_v<T> ? kDLInt : kDLUInt;
  if (std::is_floating_point_v<T>) code = kDLFloat;
  if (std::is_same_v<std::remove_cv_t<T>, bool>) code = kDLBool;
  return {code, 8 * sizeof(T), 1};
}

/// Copies share their elements, as in PyTorch.
class Tensor {
 public:
  /// A view, whose memory `owner` or else the caller keeps.
  explicit Tensor(const DLTensor& tensor, std::shared_ptr<void> owner = nullptr)
      : owner_(std::move(owner)),
        data_(static_cast<char*>(tensor.data) + tensor.byte_offset),
        dtype_(tensor.dtype),
        sizes_(tensor.shape, tensor.shape + tensor.ndim),
        strides_(tensor.strides != nullptr ? Sizes(tensor.strides, tensor.strides + tensor.ndim)
                                           : row_major(sizes_)) {
    if (tensor.device.device_type != kDLCPU) throw Error("the tensor is not on the CPU");
  }

  /// Row-major, and not initialized.
  Tensor(DLDataType dtype, Sizes sizes)
      : dtype_(dtype), sizes_(std::move(sizes)), strides_(row_major(sizes_)) {
    owner_ = allocate(count() * dtype.bits / 8);
    data_ = static_cast<char*>(owner_.get());
  }

  /// A copy of `values`.
  template <class T>
  Tensor(const std::vector<T>& values, Sizes sizes) : Tensor(dtype_of<T>(), std::move(sizes)) {
    if (values.size() != count()) {
      throw Error("the sizes need " + std::to_string(count()) + " values, but there are " +
                  std::to_string(values.size()));
    }
    std::copy(values.begin(), values.end(), reinterpret_cast<T*>(data_));
  }

  /// The caller keeps the memory. Without strides, it is row-major.
  template <class T>
  static Tensor view(T* data, Sizes sizes, Sizes strides = {}) {
    if (!strides.empty() && strides.size() != sizes.size()) throw Error("each size needs a stride");
    return Tensor(DLTensor{data,
                           {kDLCPU, 0},
                           static_cast<int32_t>(sizes.size()),
                           dtype_of<T>(),
                           sizes.data(),
                           strides.empty() ? nullptr : strides.data(),
                           0});
  }

  /// Of a floating dtype, with one element behind all.
  static Tensor ones(DLDataType dtype, Sizes sizes) {
    Tensor one = dtype.bits == 64 ? Tensor(std::vector{1.0}, {}) : Tensor(std::vector{1.0F}, {});
    if (dtype.bits == 16)
      one = Tensor(std::vector<uint16_t>{uint16_t(dtype.code == kDLBfloat ? 0x3f80 : 0x3c00)}, {});
    if ((dtype.code != kDLFloat && dtype.code != kDLBfloat) || one.dtype_.bits != dtype.bits)
      throw Error("there are no ones of that dtype");
    one.dtype_ = dtype;
    one.strides_.resize(sizes.size());
    one.sizes_ = std::move(sizes);
    return one;
  }

  /// Aligned as an arena must be.
  static std::shared_ptr<void> allocate(size_t bytes) {
    static constexpr std::align_val_t kAlignment{GRAPHOPT_ARENA_ALIGNMENT};
    return {operator new(bytes, kAlignment),
            [](void* memory) { operator delete(memory, kAlignment); }};
  }

  [[nodiscard]] DLDataType dtype() const { return dtype_; }
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] const Sizes& strides() const { return strides_; }
  [[nodiscard]] size_t count() const {
    return std::accumulate(sizes_.begin(), sizes_.end(), size_t{1}, std::multiplies<>());
  }
  [[nodiscard]] void* data() const { return data_; }
  /// It points into this object.
  [[nodiscard]] DLTensor described() const {
    return {data_,
            {kDLCPU, 0},
            static_cast<int32_t>(sizes_.size()),
            dtype_,
            const_cast<int64_t*>(sizes_.data()),
            const_cast<int64_t*>(strides_.data()),
            0};
  }

  [[nodiscard]] bool is_row_major() const {
    const Sizes dense = row_major(sizes_);
    for (size_t dim = 0; dim < sizes_.size(); ++dim) {
      if (sizes_[dim] > 1 && strides_[dim] != dense[dim]) return count() == 0;
    }
    return true;
  }

  /// Copies the elements of a tensor with the same dtype and sizes.
  void assign(const Tensor& other) const {
    if (other.dtype_.code != dtype_.code || other.dtype_.bits != dtype_.bits ||
        other.sizes_ != sizes_)
      throw Error("the tensors differ in their dtype or their sizes");
    if (is_row_major() && other.is_row_major()) {
      std::copy_n(other.data_, count() * dtype_.bits / 8, data_);
    } else {
      assign_from_dim(0, other.strides_, other.data_, data_);
    }
  }

  /// A row-major copy.
  [[nodiscard]] Tensor clone() const {
    Tensor copy(dtype_, sizes_);
    copy.assign(*this);
    return copy;
  }

  /// All elements of a row-major tensor. They last as long as it does.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    if (dtype_.code != dtype_of<T>().code || dtype_.bits != dtype_of<T>().bits)
      throw Error("the tensor has another dtype");
    if (!is_row_major()) throw Error("the tensor is not row-major; clone it");
    return {reinterpret_cast<T*>(data_), count()};
  }

  template <class T>
  [[nodiscard]] T item() const {
    if (count() != 1) throw Error("the tensor has " + std::to_string(count()) + " elements");
    return values<T>()[0];
  }

 private:
  static Sizes row_major(const Sizes& sizes) {
    Sizes strides(sizes.size());
    int64_t stride = 1;
    for (size_t dim = sizes.size(); dim-- > 0;) {
      strides[dim] = stride;
      // An element has up to 128 bits, whose count must fit too.
      if (sizes[dim] < 0 || sizes[dim] > (INT64_MAX >> 7) / stride)
        throw Error("a size is negative, or too large");
      stride *= std::max<int64_t>(sizes[dim], 1);
    }
    return strides;
  }

  void assign_from_dim(size_t dim, const Sizes& from_strides, const char* from, char* to) const {
    const int64_t bytes = dtype_.bits / 8;
    if (dim == sizes_.size()) std::copy_n(from, bytes, to);
    for (int64_t i = 0; dim < sizes_.size() && i < sizes_[dim]; ++i) {
      assign_from_dim(dim + 1, from_strides, from + (i * from_strides[dim] * bytes),
                      to + (i * strides_[dim] * bytes));
    }
  }

  std::shared_ptr<void> owner_;
  char* data_ = nullptr;
  DLDataType dtype_;
  Sizes sizes_, strides_;
};

}  // namespace graphopt::run
