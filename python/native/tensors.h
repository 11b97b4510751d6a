// PyTorch's tensors as a compiled library sees them, and the library's layouts as tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "bridge/dtypes.h"
#include "gpu.h"
#include "graphopt/abi.h"
#include "pool.h"

namespace graphopt::python {

using Tensors = std::vector<at::Tensor>;

// Whether its elements lie in its storage as its sizes and strides say.
inline bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet lazy({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                      c10::DispatchKey::ZeroTensor, c10::DispatchKey::Python});
  return !tensor.is_meta() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         tensor.has_storage() && !tensor.key_set().has_any(lazy);
}

inline c10::IntArrayRef sizes_of(const DLTensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.ndim};
}
inline c10::IntArrayRef strides_of(const DLTensor& tensor) {
  return {tensor.strides, tensor.strides + tensor.ndim};
}

inline c10::Storage new_storage(size_t bytes, c10::Device device) {
  if (device.type() == gpu().type) return gpu().allocate(bytes, device);
  return {{}, static_cast<int64_t>(bytes), &pooled_allocator(), /*resizable=*/true};
}

inline at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

inline at::Tensor tensor_over(c10::Storage storage, const DLTensor& type, int64_t base_bytes = 0) {
  const at::ScalarType dtype = bridge::to_torch(type.dtype);
  const auto offset = (base_bytes + type.byte_offset) / c10::elementSize(dtype);
  return tensor_over(std::move(storage), dtype, sizes_of(type), strides_of(type),
                     static_cast<int64_t>(offset));
}

// All of the storage, as a vector.
inline at::Tensor flat_over(c10::Storage storage, at::ScalarType dtype) {
  const auto size = static_cast<int64_t>(storage.nbytes() / c10::elementSize(dtype));
  return tensor_over(std::move(storage), dtype, {size}, {1}, 0);
}

inline at::Tensor allocate(const graphopt_layout& layout, c10::Device device) {
  return tensor_over(new_storage(layout.storage_bytes, device), layout.tensor);
}

inline at::Tensor allocate_bytes(size_t bytes, c10::Device device) {
  return flat_over(new_storage(bytes, device), at::kByte);
}

// A call's intermediate and saved values, and the header in which forward notes their sizes.
struct Arena {
  at::Tensor memory;
  // The host cannot read a GPU's arena, so there the header is kept apart. Empty on the CPU.
  std::vector<uint64_t> record;

  [[nodiscard]] const void* header() const {
    return record.empty() ? memory.const_data_ptr() : record.data();
  }
};

// Zeroed memory on the host, aligned as a header must be.
inline std::vector<uint64_t> header_memory(size_t bytes) {
  return std::vector<uint64_t>((bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t));
}

}  // namespace graphopt::python
