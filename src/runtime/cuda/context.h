// What the GPU's routines share. They are compiled by nvcc with the first library that needs them,
// so that graphopt itself builds without CUDA. Each does what its namesake in routine.h does.
#pragma once

#include <map>
#include <mutex>

#include "runtime/cuda/launch.h"
#include "runtime/device.h"
#include "runtime/routine.h"
#include "support/size_arithmetic.h"

namespace graphopt::runtime::cuda {

// In bytes: the widest load, which the fast kernels of cuBLASLt and all of cuDNN's rely on.
inline constexpr uint32_t kWideAlignment = 16;

inline bool is_wide_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kWideAlignment == 0;
}

// Throws unless `status` is a success.
void check(cudaError_t status, const char* action);

// The stream of the call which this thread is running.
cudaStream_t stream();

// The call itself. While a graph is captured, it is a copy with another stream.
const graphopt_call*& running_call();

// For a routine's own kernel, which may `report` one of `messages`.
LaunchContext context_for_checks(const RoutineSpec& spec, const char* const* messages);

std::unique_ptr<Replayer> make_graph_replayer();

template <class Parameter>
void launch(void (*kernel)(Parameter), i64 blocks, int threads, const Parameter& parameter) {
  check(launch_on(stream(), kernel, blocks, threads, parameter), "launching a kernel");
}

// The single instance of T for one GPU. It is never destroyed, since at exit the driver may have
// gone first.
template <class T>
T& per_gpu(int ordinal) {
  static std::mutex mutex;
  static auto* const all = new std::map<int, T>;
  const std::scoped_lock lock(mutex);
  return (*all)[ordinal];
}

// Divides a routine's scratch memory into pieces that are aligned as cuBLASLt and cuDNN ask.
class Scratch {
 public:
  size_t reserve(size_t bytes) {
    const size_t offset = bytes_;
    bytes_ += aligned(bytes);
    return offset;
  }
  [[nodiscard]] size_t bytes() const { return bytes_ > 0 ? bytes_ + kAlignment : 0; }

  static void* at(std::byte* scratch, size_t offset) {
    const auto address = reinterpret_cast<size_t>(scratch);
    return scratch + (aligned(address) - address) + offset;
  }

 private:
  static constexpr size_t kAlignment = 256;
  static size_t aligned(size_t bytes) { return round_up(static_cast<i64>(bytes), kAlignment); }

  size_t bytes_ = 0;
};

}  // namespace graphopt::runtime::cuda
