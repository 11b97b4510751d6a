#include "bridge/bridge.h"
#include "runtime/failure.h"
#include "runtime/program.h"
#include "runtime/routine.h"

namespace graphopt::runtime {
namespace {

void check(int status, const graphopt_error& error) {
  if (status != GRAPHOPT_OK) throw Failure(static_cast<graphopt_status>(status), error.message);
}

class TorchHolder final : public Holder {
 public:
  TorchHolder(int count, DLDevice device) {
    graphopt_error error;
    check(graphopt_torch_open(count, device, &store_, &lasts_, &error), error);
  }
  TorchHolder(const TorchHolder&) = delete;
  TorchHolder& operator=(const TorchHolder&) = delete;
  ~TorchHolder() override { graphopt_torch_close(store_); }

  [[nodiscard]] bool lasts() const override { return lasts_ != 0; }
  char* hold(int tensor, int64_t bytes) override {
    void* data = nullptr;
    graphopt_error error;
    check(graphopt_torch_hold(store_, tensor, bytes, &data, &error), error);
    return static_cast<char*>(data);
  }
  void drop(int tensor) override { graphopt_torch_drop(store_, tensor); }
  [[nodiscard]] GraphoptTorchStore* store() const override { return store_; }

 private:
  GraphoptTorchStore* store_ = nullptr;
  int lasts_ = 0;
};

class TorchCall final : public Routine {
 public:
  TorchCall(Routines::TorchCall description, DLDevice device)
      : description_(std::move(description)) {
    graphopt_error error{};
    call_ = graphopt_torch_prepare(description_.text.c_str(), &error);
    if (call_ == nullptr) throw Failure(GRAPHOPT_FAILED, error.message);
    // The bridge takes the arguments and then the results, which is also the order of the slots.
    const auto add = [&](Operand& operand) {
      tensors_.push_back({nullptr, device,
                          operand.present ? static_cast<int32_t>(operand.sizes.size()) : -1,
                          operand.dtype, operand.sizes.data(), operand.strides.data(), 0});
    };
    for_each_read(description_, add);
    for_each_written(description_, add);
  }
  TorchCall(const TorchCall&) = delete;
  TorchCall& operator=(const TorchCall&) = delete;
  ~TorchCall() override { graphopt_torch_release(call_); }

  [[nodiscard]] bool calls_out() const override { return true; }

  void run(void* const* data, std::byte* /*scratch*/) const override {
    const std::vector<DLTensor> tensors = at(data);
    graphopt_error error;
    check(graphopt_torch_run(call_, tensors.data(), static_cast<int>(tensors.size()),
                             description_.integers.data(), description_.reals.data(), &error),
          error);
  }

  [[nodiscard]] bool can_be_replayed() const override { return false; }
  [[nodiscard]] bool brings_storage() const override { return true; }

  void run_holding(void* const* data, const int* held, Holder& holder) const override {
    const std::vector<DLTensor> tensors = at(data);
    graphopt_error error;
    check(graphopt_torch_run_holding(holder.store(), held, call_, tensors.data(),
                                     static_cast<int>(tensors.size()), description_.integers.data(),
                                     description_.reals.data(), &error),
          error);
  }

 private:
  [[nodiscard]] std::vector<DLTensor> at(void* const* data) const {
    std::vector<DLTensor> tensors = tensors_;
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i].data = data[i];
    return tensors;
  }

  Routines::TorchCall description_;
  GraphoptTorchCall* call_;
  std::vector<DLTensor> tensors_;
};

}  // namespace

std::unique_ptr<Holder> open_torch_holder(int count, DLDevice device) {
  return std::make_unique<TorchHolder>(count, device);
}

Holder* open_cpu_holder(int count, int /*context*/) {
  return open_torch_holder(count, {kDLCPU, 0}).release();
}

RoutinePointer make_torch_call(const RoutineSpec& spec) {
  return std::make_unique<TorchCall>(spec.read<Routines::TorchCall>(), spec.device);
}

}  // namespace graphopt::runtime
