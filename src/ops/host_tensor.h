// A tensor in this process's memory, for trying a graph at its example sizes.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "graphopt/type.h"

namespace graphopt {

class HostTensor {
 public:
  // Zeros, in storage of their own.
  explicit HostTensor(const TensorType& type);
  explicit HostTensor(const DLTensor& layout, size_t storage_bytes = 0);

  // Another view of this storage. Its offset counts from the start of the storage.
  [[nodiscard]] HostTensor view(const TensorType& type) const;
  [[nodiscard]] HostTensor view(const DLTensor& layout) const;

  // Valid while this object is.
  [[nodiscard]] DLTensor dlpack();
  [[nodiscard]] std::byte* storage() const { return storage_->data(); }

  [[nodiscard]] const std::vector<int64_t>& sizes() const { return sizes_; }
  // In row-major order.
  [[nodiscard]] std::vector<double> elements() const;
  void assign(const std::vector<double>& elements);

 private:
  void lay_out(const TensorType& type);
  void lay_out(const DLTensor& layout);
  void allocate(size_t least_bytes);
  [[nodiscard]] std::vector<std::byte*> addresses() const;

  DType dtype_ = DType::F32;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  int64_t byte_offset_ = 0;
  std::shared_ptr<std::vector<std::byte>> storage_;
};

}  // namespace graphopt
