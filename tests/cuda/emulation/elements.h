#pragma once

#include "runtime/cuda/floats.h"

namespace emulation {

// The stand-ins number their types as graphopt does, and compute in double precision.
inline double get(int type, const void* data, int64_t at) {
  namespace cuda = graphopt::runtime::cuda;
  return cuda::read<double>(static_cast<cuda::Float>(type), data, at);
}

inline void put(int type, void* data, int64_t at, double value) {
  namespace cuda = graphopt::runtime::cuda;
  cuda::write(static_cast<cuda::Float>(type), data, at, value);
}

inline bool is_aligned(const void* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace emulation
