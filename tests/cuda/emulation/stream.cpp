// The runtime's calls on the host. As on a GPU, none may allocate or wait during a capture.
#include "stream.h"

#include <array>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "bridge/bridge.h"

namespace {

// The one stream that the tests pass. Work on any other, the default one too, is a mistake.
cudaStream_t const kStream = reinterpret_cast<cudaStream_t>(0x57e4);  // NOLINT(*-int-to-ptr)

std::mutex one_at_a_time;
bool is_capturing = false;
std::vector<std::function<void()>> captured;

cudaError_t unless_capturing() {
  return is_capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

}  // namespace

bool emulation::enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::scoped_lock lock(one_at_a_time);
  if (stream != kStream) return false;
  if (is_capturing) {
    captured.push_back(std::move(work));
  } else {
    work();
  }
  return true;
}

extern "C" {

void* emulation_stream() { return kStream; }

void emulation_capture(bool begins) {
  if (begins) captured.clear();
  is_capturing = begins;
}

void emulation_replay() {
  for (const std::function<void()>& work : captured) work();
}

// The linker puts these two in the place of the bridge's, since this libtorch has only a CPU.
int __wrap_graphopt_torch_stream(DLDevice /*device*/, void** stream, graphopt_error* /*error*/) {
  *stream = nullptr;
  return GRAPHOPT_OK;
}

int __wrap_graphopt_torch_run(const GraphoptTorchCall* call, const DLTensor* tensors, int count,
                              const int64_t* integers, const double* reals, graphopt_error* error) {
  std::vector<DLTensor> on_cpu(tensors, tensors + count);
  for (DLTensor& tensor : on_cpu) {
    if (tensor.device.device_type != kDLCUDA) std::abort();
    tensor.device = {kDLCPU, 0};
  }
  return graphopt_torch_run(call, on_cpu.data(), count, integers, reals, error);
}
}

const char* cudaGetErrorString(cudaError_t error) {
  return std::array{"no error", "invalid argument", "invalid configuration argument",
                    "invalid device ordinal", "operation not permitted when stream is capturing"}
      .at(error);
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int ordinal) {
  return ordinal == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) == 0 ? unless_capturing() : cudaErrorInvalidValue;
}
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return cudaMalloc(memory, bytes);
}
cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  *on_device = on_host;
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  memcpy(to, from, bytes);
  return unless_capturing();
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return unless_capturing(); }
cudaError_t cudaDeviceSynchronize() { return unless_capturing(); }

// Work runs in the order in which it is queued, so no stream has to wait for another.
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* /*event*/, unsigned /*flags*/) {
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t /*stream*/) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t /*stream*/, cudaEvent_t /*event*/,
                                unsigned /*flags*/) {
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t /*event*/) { return cudaSuccess; }
