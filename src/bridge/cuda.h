// What the bridge asks of PyTorch's CUDA. It needs no CUDA header or library to build.
#pragma once

#include <c10/core/Storage.h>

namespace graphopt::bridge {

// This thread's current stream on the GPU, as a cudaStream_t.
void* current_stream(c10::Device gpu);

// Whether that stream is being captured in a CUDA graph.
bool is_capturing(c10::Device gpu);

// From the allocator that PyTorch's own tensors on the device come from.
c10::Storage new_storage(size_t bytes, c10::Device device);

}  // namespace graphopt::bridge
