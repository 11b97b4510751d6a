#include "runtime/native_call.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <string>

#include "runtime/failure.h"
#include "runtime/program.h"
#include "runtime/tvm_ffi.h"

namespace graphopt::runtime {
namespace {

// The arguments of one call. They point into each other, so each call has a copy of its own.
struct Frame {
  std::vector<DLTensor> tensors;       // the operands, and then the results
  std::vector<graphopt_value> values;  // the arguments, and then the items of lists
};

class NativeCall final : public Routine {
 public:
  NativeCall(const RoutineSpec& spec, NativeFacilities facilities)
      : entry_(*spec.step->kernel.native),
        description_(spec.read<Routines::NativeCall>()),
        stream_(facilities.stream) {
    if (entry_.run == nullptr) {
      throw Failure(GRAPHOPT_FAILED,
                    std::string("the kernel ") + entry_.name + " is not in its shared library");
    }
    const auto add = [&](Operand& operand) {
      frame_.tensors.push_back({nullptr, spec.device, static_cast<int32_t>(operand.sizes.size()),
                                operand.dtype, operand.sizes.data(), operand.strides.data(), 0});
    };
    for_each_read(description_, add);
    for_each_written(description_, add);
    read_values();
    call_ = {.version = GRAPHOPT_KERNEL_VERSION,
             .arg_count = description_.argument_count,
             .result_count = static_cast<int32_t>(description_.results.size()),
             .threads = spec.threads,
             .parallel_for = facilities.parallel_for};
    if (entry_.prepare == nullptr) return;
    Frame frame = frame_;
    graphopt_kernel_call call = call_on(frame);
    check(reinterpret_cast<graphopt_kernel*>(entry_.prepare)(&call), call, " to prepare");
    call_.scratch_bytes = call.scratch_bytes;
    call_.state = call.state;
    call_.release = call.release;
  }
  NativeCall(const NativeCall&) = delete;
  NativeCall& operator=(const NativeCall&) = delete;
  ~NativeCall() override {
    if (call_.release != nullptr) call_.release(call_.state);
  }

  [[nodiscard]] size_t scratch_bytes() const override { return call_.scratch_bytes; }

  [[nodiscard]] bool can_be_replayed() const override { return false; }

  [[nodiscard]] bool calls_out() const override { return true; }

  void run(void* const* data, std::byte* scratch) const override {
    Frame frame = frame_;
    for (size_t i = 0; i < frame.tensors.size(); ++i) frame.tensors[i].data = data[i];
    graphopt_kernel_call call = call_on(frame);
    call.scratch = scratch;
    call.stream = stream_ != nullptr ? stream_() : nullptr;
    check(entry_.is_tvm_ffi ? call_tvm_ffi(entry_.run, call)
                            : reinterpret_cast<graphopt_kernel*>(entry_.run)(&call),
          call, "");
  }

 private:
  // Until `call_on`, a tensor or a list holds its position in the frame.
  void read_values() {
    size_t next_tensor = 0;
    size_t next_real = 0;
    size_t next_letter = 0;
    auto next_items = static_cast<int64_t>(description_.argument_count);
    for (size_t i = 0; i < description_.kinds.size(); ++i) {
      const int64_t number = description_.integers[i];
      graphopt_value& value = frame_.values.emplace_back();
      value.kind = description_.kinds[i];
      value.integer = number;
      if (value.kind == GRAPHOPT_TENSOR) value.integer = static_cast<int64_t>(next_tensor++);
      if (value.kind == GRAPHOPT_REAL) value.real = description_.reals[next_real++];
      if (value.kind == GRAPHOPT_TEXT) {
        value.text = texts_.emplace_back(description_.texts, next_letter, number).c_str();
        next_letter += number;
      }
      if (value.kind == GRAPHOPT_LIST) {
        value.count = static_cast<uint32_t>(number);
        value.integer = std::exchange(next_items, next_items + number);
      }
    }
  }

  [[nodiscard]] graphopt_kernel_call call_on(Frame& frame) const {
    for (graphopt_value& value : frame.values) {
      if (value.kind == GRAPHOPT_TENSOR) value.tensor = frame.tensors.data() + value.integer;
      if (value.kind == GRAPHOPT_LIST) value.items = frame.values.data() + value.integer;
    }
    graphopt_kernel_call call = call_;
    call.args = frame.values.data();
    call.results = frame.tensors.data() + description_.arguments.size();
    return call;
  }

  void check(int status, const graphopt_kernel_call& call, const char* doing) const {
    if (status == 0) return;
    const std::string message(call.message, strnlen(call.message, sizeof call.message));
    throw Failure(GRAPHOPT_FAILED, std::string("the kernel ") + entry_.name + " failed" + doing +
                                       (message.empty() ? " with status " + std::to_string(status)
                                                        : ": " + message));
  }

  const NativeEntry& entry_;
  Routines::NativeCall description_;
  void* (*stream_)();
  std::deque<std::string> texts_;
  Frame frame_;
  graphopt_kernel_call call_{};
};

}  // namespace

RoutinePointer make_native_call(const RoutineSpec& spec, NativeFacilities facilities) {
  return std::make_unique<NativeCall>(spec, facilities);
}

}  // namespace graphopt::runtime
