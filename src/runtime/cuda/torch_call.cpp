// libtorch queues an op on its own current stream. If that is not the caller's, each waits for the
// other, and the host for neither.
#include "bridge/bridge.h"
#include "runtime/cuda/context.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

void make_wait(cudaStream_t waiting, cudaStream_t awaited) {
  if (waiting == awaited) return;
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  cudaError_t status = cudaEventRecord(event, awaited);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(waiting, event, 0);
  static_cast<void>(cudaEventDestroy(event));
  check(status, "ordering two streams");
}

class TorchCall final : public Routine {
 public:
  explicit TorchCall(const RoutineSpec& spec)
      : call_(make_torch_call(spec)), device_(spec.device) {}

  void run(void* const* data, std::byte* scratch) const override {
    void* theirs = nullptr;
    graphopt_error error{};
    if (graphopt_torch_stream(device_, &theirs, &error) != GRAPHOPT_OK)
      throw std::runtime_error(error.message);
    make_wait(static_cast<cudaStream_t>(theirs), stream());
    call_->run(data, scratch);
    make_wait(stream(), static_cast<cudaStream_t>(theirs));
  }

 private:
  RoutinePointer call_;
  DLDevice device_;
};

}  // namespace
}  // namespace cuda

RoutinePointer make_cuda_torch_call(const RoutineSpec& spec) {
  return std::make_unique<cuda::TorchCall>(spec);
}

}  // namespace graphopt::runtime
