#include "runtime/routine.h"
#include "runtime/strided.h"

namespace graphopt::runtime {
namespace {

// For the dtypes that kernels do not know, so it is general rather than fast.
class Copy final : public Routine {
 public:
  explicit Copy(const Routines::Copy& copy) : from_(copy.source), to_(copy.destination) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    copy_elements(described(from_, data), described(to_, data));
  }

 private:
  static DLTensor described(const Operand& operand, void* const* data) {
    return {.data = operand.in(data),
            .ndim = static_cast<int32_t>(operand.sizes.size()),
            .dtype = operand.dtype,
            .shape = const_cast<int64_t*>(operand.sizes.data()),
            .strides = const_cast<int64_t*>(operand.strides.data())};
  }

  Operand from_;
  Operand to_;
};

}  // namespace

RoutinePointer make_copy(const RoutineSpec& spec) {
  return std::make_unique<Copy>(spec.read<Routines::Copy>());
}

}  // namespace graphopt::runtime
