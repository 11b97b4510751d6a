// PyTorch's tensors as a compiled library sees them, and the library's layouts as tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "bridge/dtypes.h"
#include "graphopt/abi.h"
#include "pool.h"

namespace graphopt::python {

using Tensors = std::vector<at::Tensor>;

inline bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet lazy({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                      c10::DispatchKey::ZeroTensor, c10::DispatchKey::Python});
  return tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         tensor.has_storage() && !tensor.key_set().has_any(lazy);
}

inline c10::IntArrayRef sizes_of(const DLTensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.ndim};
}
inline c10::IntArrayRef strides_of(const DLTensor& tensor) {
  return {tensor.strides, tensor.strides + tensor.ndim};
}

inline c10::Storage new_storage(size_t bytes) {
  return {{}, static_cast<int64_t>(bytes), &pooled_allocator(), /*resizable=*/true};
}

inline at::Tensor tensor_over(c10::Storage storage, at::ScalarType dtype, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides, int64_t offset) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU),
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

inline at::Tensor allocate(const graphopt_layout& layout) {
  return tensor_over(new_storage(layout.storage_bytes), layout.tensor);
}

inline at::Tensor allocate_arena(size_t bytes) { return flat_over(new_storage(bytes), at::kByte); }

}  // namespace graphopt::python
