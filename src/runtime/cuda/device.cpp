// A GPU as a Device, and the routine that launches a generated kernel.
#include "runtime/device.h"

#include <atomic>
#include <utility>

#include "runtime/cuda/context.h"
#include "runtime/cuda/gpu_context.h"
#include "runtime/failure.h"

namespace graphopt::runtime {
namespace cuda {
namespace {

int current_gpu() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "finding a GPU");
  return ordinal;
}

class Entered {
 public:
  Entered(int ordinal, const graphopt_call* call)
      : context_(ordinal), call_(std::exchange(running_call(), call)) {}
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() { running_call() = call_; }

 private:
  CurrentContext context_;
  const graphopt_call* call_;
};

// What the library keeps for one GPU. A CUDA graph may refer to it after every plan has gone.
class Resident {
 public:
  Resident() {
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, sizeof(DeviceFault), cudaHostAllocMapped), "allocating");
    on_host_ = new (memory) DeviceFault{};
    check(cudaHostGetDevicePointer(&memory, on_host_, 0), "mapping memory");
    on_device_ = static_cast<DeviceFault*>(memory);
  }

  [[nodiscard]] DeviceFault* fault() const { return on_device_; }

  const void* copy_of(const ConstantEntry& constant) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = constants_.find(&constant); found != constants_.end())
      return found->second;
    void* copy = nullptr;
    check(cudaMalloc(&copy, constant.bytes), "allocating a constant");
    check(cudaMemcpy(copy, constant.data, constant.bytes, cudaMemcpyHostToDevice), "copying");
    // That may return before the bytes have arrived, and the caller's stream need not wait for it.
    check(cudaStreamSynchronize(nullptr), "copying");
    return constants_[&constant] = copy;
  }

  void throw_any_fault(const char* note) {
    if (!has_fault()) return;
    const std::scoped_lock lock(mutex_);
    if (!has_fault()) return;
    // Other threads of that kernel, and the kernels after it, would report it again.
    static_cast<void>(cudaDeviceSynchronize());
    const DeviceFault found = std::exchange(*on_host_, {});
    const Failure failure(
        Fault{found.messages[found.check], found.is_index, found.index, found.size});
    throw Failure(failure.status(), std::string(failure.what()) + "\n  at " + found.origin + note);
  }

 private:
  [[nodiscard]] bool has_fault() const {
    return std::atomic_ref(on_host_->is_written).load(std::memory_order_acquire) != 0;
  }

  DeviceFault* on_host_;
  DeviceFault* on_device_;
  std::mutex mutex_;
  std::map<const ConstantEntry*, void*> constants_;
};

class Gpu final : public Device {
 public:
  Gpu() : Device(kDLCUDA) {}

  [[nodiscard]] int context_for(const Program& program, const DLTensor* inputs) const override {
    for (int i = 0; i < program.inputs.count; ++i) {
      if (inputs[i].device.device_type == kDLCUDA) return inputs[i].device.device_id;
    }
    return current_gpu();
  }

  void enter(int context, const graphopt_call* call,
             const std::function<void()>& action) const override {
    const Entered entered(context, call);
    auto& resident = per_gpu<Resident>(context);
    if (call == nullptr) return action();
    resident.throw_any_fault("\n  note: this was in an earlier call, whose results are not valid");
    action();
    resident.throw_any_fault("");
  }

  [[nodiscard]] const void* address_of(const ConstantEntry& constant) const override {
    return per_gpu<Resident>(current_gpu()).copy_of(constant);
  }

  [[nodiscard]] std::unique_ptr<Replayer> make_replayer() const override {
    return make_graph_replayer();
  }

  void synchronize(int context, const graphopt_call& call) const override {
    const Entered entered(context, &call);
    check(cudaStreamSynchronize(stream()), "waiting for the stream");
    per_gpu<Resident>(context).throw_any_fault("");
  }
};

class GridKernel final : public Routine {
 public:
  explicit GridKernel(const RoutineSpec& spec)
      : step_(*spec.step),
        reals_(spec.description.reals),
        context_(context_for_checks(spec, nullptr)) {
    DescriptionDecoder<Operand> decoder(spec.description);
    settings_ = decoder.take<Routines::CudaKernel>();
    integers_ = decoder.remaining_integers();
  }

  void run(void* const* data, std::byte* /*scratch*/) const override {
    GridLaunch launch{.call = {data, integers_.data(), reals_.data(), 0},
                      .context = context_,
                      .stream = stream(),
                      .blocks = settings_.blocks,
                      .sizes_suit_packs = settings_.misfit == 0};
    launch.context.seed = running_call()->seed;
    launch.context.device_seed = running_call()->device_seed;
    check(static_cast<cudaError_t>(step_.kernel.on_gpu(launch)), "launching a kernel");
  }

 private:
  const StepEntry& step_;
  Routines::CudaKernel settings_;
  std::vector<int64_t> integers_;
  std::vector<double> reals_;
  LaunchContext context_;
};

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw Failure(GRAPHOPT_FAILED,
                std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

const graphopt_call*& running_call() {
  thread_local const graphopt_call* call = nullptr;
  return call;
}

cudaStream_t stream() { return static_cast<cudaStream_t>(running_call()->stream); }

LaunchContext context_for_checks(const RoutineSpec& spec, const char* const* messages) {
  return {0, nullptr, per_gpu<Resident>(spec.device.device_id).fault(), spec.step->origin,
          messages};
}

}  // namespace cuda

const Device& cuda_device() {
  static const cuda::Gpu gpu;
  return gpu;
}

RoutinePointer make_cuda_kernel(const RoutineSpec& spec) {
  return std::make_unique<cuda::GridKernel>(spec);
}

}  // namespace graphopt::runtime
