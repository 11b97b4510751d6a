// The runtime's calls on the host. As on a GPU, none may allocate or wait during a capture.
#include "stream.h"

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

using Work = std::vector<std::function<void()>>;

// A stream that the runtime has made, which it may only capture.
struct CUstream_st {
  Work captured;
};
struct CUgraph_st {
  Work work;
};
struct CUgraphExec_st {
  Work work;
};

namespace {

// The one stream that the tests pass. Work on any other, the default one too, is a mistake.
cudaStream_t const kStream = reinterpret_cast<cudaStream_t>(0x57e4);  // NOLINT(*-int-to-ptr)

std::mutex one_at_a_time;
bool is_capturing = false;
Work captured;
thread_local cudaStream_t own_capture = nullptr;

cudaError_t unless_capturing() {
  return is_capturing || own_capture != nullptr ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

}  // namespace

bool emulation::enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::scoped_lock lock(one_at_a_time);
  if (!is_on_first_gpu() || stream != (own_capture != nullptr ? own_capture : kStream))
    return false;
  if (own_capture != nullptr) {
    own_capture->captured.push_back(std::move(work));
  } else if (is_capturing) {
    captured.push_back(std::move(work));
  } else {
    work();
  }
  return true;
}

int64_t& emulation::number(const std::string& name) {
  static std::mutex mutex;
  static std::map<std::string, int64_t> numbers;
  const std::scoped_lock lock(mutex);
  return numbers[name];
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

int64_t* emulation_number(const char* name) { return &emulation::number(name); }
}

const char* cudaGetErrorString(cudaError_t error) {
  return std::array{"no error", "invalid argument", "invalid configuration argument",
                    "invalid device ordinal", "operation not permitted when stream is capturing"}
      .at(error);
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

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st;
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == kStream) return cudaErrorStreamCaptureUnsupported;  // as the default stream is
  own_capture = stream;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  own_capture = nullptr;
  *graph = new CUgraph_st{std::move(stream->captured)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *runnable = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  ++emulation::number("graph launches");
  const auto run = [all = runnable->work] {
    for (const std::function<void()>& work : all) work();
  };
  return emulation::enqueue(stream, run) ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  delete runnable;
  return cudaSuccess;
}
