#include "bridge/bridge.h"
#include "runtime/failure.h"
#include "runtime/routine.h"

namespace graphopt::runtime {
namespace {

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

  void run(void* const* data, std::byte* /*scratch*/) const override {
    std::vector<DLTensor> tensors = tensors_;
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i].data = data[i];
    graphopt_error error{};
    const int status =
        graphopt_torch_run(call_, tensors.data(), static_cast<int>(tensors.size()),
                           description_.integers.data(), description_.reals.data(), &error);
    if (status != GRAPHOPT_OK) throw Failure(static_cast<graphopt_status>(status), error.message);
  }

 private:
  Routines::TorchCall description_;
  GraphoptTorchCall* call_;
  std::vector<DLTensor> tensors_;
};

}  // namespace

RoutinePointer make_torch_call(const RoutineSpec& spec) {
  return std::make_unique<TorchCall>(spec.read<Routines::TorchCall>(), spec.device);
}

}  // namespace graphopt::runtime
