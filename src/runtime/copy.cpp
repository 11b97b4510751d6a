#include <cstring>

#include "runtime/routine.h"

namespace graphopt::runtime {
namespace {

// For the dtypes that kernels do not know, so it is general rather than fast.
class Copy final : public Routine {
 public:
  explicit Copy(const Routines::Copy& copy) : from_(copy.source), to_(copy.destination) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    copy_from_dim(0, from_.in<const char>(data), to_.in<char>(data));
  }

 private:
  void copy_from_dim(size_t dim, const char* from, char* to) const {
    const int64_t bytes = from_.dtype.bits / 8;
    if (dim == from_.sizes.size()) {
      std::memcpy(to, from, bytes);
      return;
    }
    for (int64_t i = 0; i < from_.sizes[dim]; ++i) {
      copy_from_dim(dim + 1, from + (i * from_.strides[dim] * bytes),
                    to + (i * to_.strides[dim] * bytes));
    }
  }

  Operand from_;
  Operand to_;
};

}  // namespace

RoutinePointer make_copy(const RoutineSpec& spec) {
  return std::make_unique<Copy>(spec.read<Routines::Copy>());
}

}  // namespace graphopt::runtime
