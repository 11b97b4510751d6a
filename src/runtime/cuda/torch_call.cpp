// libtorch queues an op on its own current stream. If that is not the caller's, each waits for the
// other, and the host for neither.
#include "bridge/bridge.h"
#include "runtime/cuda/context.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

cudaError_t order(cudaStream_t waiting, cudaStream_t awaited) {
  if (waiting == awaited) return cudaSuccess;
  cudaEvent_t event = nullptr;
  cudaError_t status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (status != cudaSuccess) return status;
  status = cudaEventRecord(event, awaited);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(waiting, event, 0);
  static_cast<void>(cudaEventDestroy(event));
  return status;
}

void make_wait(cudaStream_t waiting, cudaStream_t awaited) {
  check(order(waiting, awaited), "ordering two streams");
}

cudaStream_t torchs_stream(DLDevice device) {
  void* theirs = nullptr;
  graphopt_error error;
  if (graphopt_torch_stream(device, &theirs, &error) != GRAPHOPT_OK)
    throw std::runtime_error(error.message);
  return static_cast<cudaStream_t>(theirs);
}

class TorchCall final : public Routine {
 public:
  explicit TorchCall(const RoutineSpec& spec)
      : call_(make_torch_call(spec)), device_(spec.device) {}

  [[nodiscard]] bool can_be_replayed() const override { return false; }
  [[nodiscard]] bool brings_storage() const override { return true; }

  void run(void* const* data, std::byte* scratch) const override {
    in_order([&] { call_->run(data, scratch); });
  }
  void run_holding(void* const* data, const int* held, Holder& holder) const override {
    in_order([&] { call_->run_holding(data, held, holder); });
  }

 private:
  template <class Action>
  void in_order(const Action& action) const {
    cudaStream_t theirs = torchs_stream(device_);
    make_wait(theirs, stream());
    action();
    make_wait(stream(), theirs);
  }

  RoutinePointer call_;
  DLDevice device_;
};

// PyTorch's allocator knows only of the work on its own stream.
class OrderedHolder final : public Holder {
 public:
  OrderedHolder(int count, DLDevice device)
      : holder_(open_torch_holder(count, device)), theirs_(torchs_stream(device)) {}
  OrderedHolder(const OrderedHolder&) = delete;
  OrderedHolder& operator=(const OrderedHolder&) = delete;
  // What is still held is freed now, or by a caller that keeps it.
  ~OrderedHolder() override { static_cast<void>(order(theirs_, stream())); }

  [[nodiscard]] bool lasts() const override { return holder_->lasts(); }
  [[nodiscard]] GraphoptTorchStore* store() const override { return holder_->store(); }
  char* hold(int tensor, int64_t bytes) override {
    char* data = holder_->hold(tensor, bytes);
    make_wait(stream(), theirs_);
    return data;
  }
  void drop(int tensor) override {
    make_wait(theirs_, stream());
    holder_->drop(tensor);
  }

 private:
  std::unique_ptr<Holder> holder_;
  cudaStream_t theirs_;
};

}  // namespace
}  // namespace cuda

Holder* open_cuda_holder(int count, int context) {
  return new cuda::OrderedHolder(count, {kDLCUDA, context});
}

RoutinePointer make_cuda_torch_call(const RoutineSpec& spec) {
  return std::make_unique<cuda::TorchCall>(spec);
}

}  // namespace graphopt::runtime
