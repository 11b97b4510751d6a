#pragma once

#include <cuda_runtime.h>

#include <functional>

namespace emulation {

// Runs the work at once, or keeps it while a graph is being captured. False for a wrong stream.
bool enqueue(cudaStream_t stream, std::function<void()> work);

}  // namespace emulation
