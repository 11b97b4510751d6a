// The part of CUDA that graphopt uses, on the host, for the tests alone. "Device" memory is the
// host's, and a block's threads are coroutines; see threads.cpp.
#pragma once

#include <math.h>    // NOLINT(modernize-deprecated-headers): CUDA has these in no namespace
#include <string.h>  // NOLINT(modernize-deprecated-headers)

#define __global__ static
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
// One block runs at a time.
#define __shared__ static

struct dim3 {
  explicit dim3(unsigned length = 1) : x(length) {}
  unsigned x;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorStreamCaptureUnsupported,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1 };
enum {
  cudaHostAllocMapped = 2,
  cudaEventDisableTiming = 2,
  cudaEnableDefault = 0,
  cudaStreamNonBlocking = 1
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed = 2 };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;

#pragma GCC visibility push(default)
extern dim3 threadIdx, blockIdx;

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* ordinal);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, void* found);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable);
void __syncthreads();
int __syncthreads_or(int holds);

namespace emulation {

struct Kernel {
  void (*function)();
  void (*call)(void (*function)(), const void* parameter);
  size_t parameter_bytes;
};
cudaError_t launch(Kernel kernel, dim3 grid, dim3 block, const void* parameter,
                   cudaStream_t stream);
// Waits for the whole warp, and returns the bits that the given lane brought.
unsigned long long exchange(unsigned mask, unsigned long long bits, unsigned lane);

}  // namespace emulation
#pragma GCC visibility pop

template <class Parameter>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameter), dim3 grid, dim3 block, void** parameters,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  const auto call = [](void (*function)(), const void* parameter) {
    reinterpret_cast<void (*)(Parameter)>(function)(*static_cast<const Parameter*>(parameter));
  };
  return emulation::launch({reinterpret_cast<void (*)()>(kernel), call, sizeof(Parameter)}, grid,
                           block, parameters[0], stream);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulation::exchange(mask, bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

// Threads take turns only at barriers and shuffles, so plain accesses are atomic.
template <class T>
T atomicAdd(T* address, T term) {
  const T old = *address;
  *address = old + term;
  return old;
}

// A GPU's allocations are whole words, which the host's need not be.
template <class T>
[[gnu::no_sanitize_address]] T atomicCAS(T* address, T expected, T wanted) {
  const T old = *address;
  if (old == expected) *address = wanted;
  return old;
}

inline void __threadfence_system() {}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
