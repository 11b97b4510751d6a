// How the runtime launches a generated kernel on a GPU. Generated source embeds this file.
#pragma once

#include <cuda_runtime.h>

#include "runtime/kernel_call.h"

#define GRAPHOPT_DEVICE static __device__ __forceinline__

namespace graphopt::runtime {

inline constexpr unsigned kWholeWarp = 0xffffffff;

// The first check that a kernel failed. It lies in host memory that the GPU can write, so the host
// sees it without waiting.
struct DeviceFault {
  unsigned is_claimed;
  unsigned is_written;
  const char* const* messages;
  const char* origin;
  int check;  // among the messages
  bool is_index;
  i64 index;
  i64 size;
};

// A kernel only passes the last two on, since they are the host's addresses.
struct LaunchContext {
  u64 seed;
  const u64* device_seed;
  DeviceFault* fault;
  const char* origin;
  const char* const* messages;
};

// The thread goes on, since others may wait for it, but touches nothing through that index.
GRAPHOPT_DEVICE void report(const LaunchContext& context, int check, bool is_index = false,
                            i64 index = 0, i64 size = 0) {
  DeviceFault& fault = *context.fault;
  if (atomicCAS(&fault.is_claimed, 0U, 1U) != 0) return;
  fault.messages = context.messages;
  fault.origin = context.origin;
  fault.check = check;
  fault.is_index = is_index;
  fault.index = index;
  fault.size = size;
  __threadfence_system();
  *static_cast<volatile unsigned*>(&fault.is_written) = 1;
}

struct GridLaunch {
  KernelCall call;
  LaunchContext context;
  cudaStream_t stream;
  i64 blocks;
  bool sizes_suit_packs;  // and fit the kernel's narrower index type

  // Whether the kernel's fast form may run, which reads or writes these buffers 16 bytes at a time.
  template <class... Positions>
  [[nodiscard]] bool suits(Positions... buffers) const {
    return sizes_suit_packs && ((reinterpret_cast<u64>(call.data[buffers]) % 16 == 0) && ...);
  }
};

// A kernel's one parameter. No array is empty.
template <int kBuffers, int kIntegers, int kReals>
struct Arguments {
  void* data[kBuffers + 1];
  i64 integers[kIntegers + 1];
  double reals[kReals + 1];
  LaunchContext context;
};

template <class Parameter>
cudaError_t launch_on(cudaStream_t stream, void (*kernel)(Parameter), i64 blocks, int threads,
                      Parameter parameter) {
  if (blocks == 0) return cudaSuccess;
  if (blocks > 0x7fffffff) return cudaErrorInvalidConfiguration;
  void* parameters[] = {&parameter};
  return cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), parameters, 0,
                          stream);
}

// From sm_90 on, a generated kernel's blocks are placed while the kernel before it still runs,
// which hides most of the time between the two. Each begins with this, before it touches any
// memory.
GRAPHOPT_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <class Parameter>
cudaError_t launch_early(cudaStream_t stream, void (*kernel)(Parameter), i64 blocks, int threads,
                         Parameter parameter) {
#if __CUDA_ARCH_LIST__ >= 900
  if (blocks > 0 && blocks <= 0x7fffffff) {
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        dim3(static_cast<unsigned>(blocks)), dim3(threads), 0, stream, &early, 1};
    return cudaLaunchKernelEx(&config, kernel, parameter);
  }
#endif
  return launch_on(stream, kernel, blocks, threads, parameter);
}

template <int kBuffers, int kIntegers, int kReals>
int start(void (*kernel)(Arguments<kBuffers, kIntegers, kReals>), int threads,
          const GridLaunch& launch, const char* const* messages) {
  Arguments<kBuffers, kIntegers, kReals> arguments{};
  for (int i = 0; i < kBuffers; ++i) arguments.data[i] = launch.call.data[i];
  for (int i = 0; i < kIntegers; ++i) arguments.integers[i] = launch.call.integers[i];
  for (int i = 0; i < kReals; ++i) arguments.reals[i] = launch.call.reals[i];
  arguments.context = launch.context;
  arguments.context.messages = messages;
  return launch_early(launch.stream, kernel, launch.blocks, threads, arguments);
}

}  // namespace graphopt::runtime
