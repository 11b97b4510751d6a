#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <string>

namespace emulation {

// Runs the work at once, or keeps it while a graph is being captured. False for a wrong stream.
bool enqueue(cudaStream_t stream, std::function<void()> work);

// Whether this thread is in the context of the GPU that holds the tests' tensors.
bool is_on_first_gpu();

// A limit or a count by its name, which the tests set and read. It starts as 0.
int64_t& number(const std::string& name);

}  // namespace emulation
