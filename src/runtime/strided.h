// A caller's tensors, in any layout.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace graphopt::runtime {

inline char* first_element(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

inline std::span<const int64_t> sizes_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

int64_t stride_of(const DLTensor& tensor, int dim);
std::vector<int64_t> strides_of(const DLTensor& tensor);

// From its first element to the end of its last.
size_t span_bytes(const DLTensor& tensor);

// False only if each element surely has memory of its own.
bool may_overlap_itself(std::span<const int64_t> sizes, std::span<const int64_t> strides);

// In these two, the tensors have the same dtype and sizes.
bool have_same_layout(const DLTensor& a, const DLTensor& b);
void copy_elements(const DLTensor& from, const DLTensor& to);

}  // namespace graphopt::runtime
