#include "loops/routine_call.h"

namespace graphopt {
namespace {

// `description` is RoutineCall's, const or not.
void for_each_present(auto& description, const auto& visitor) {
  const auto visiting = [&](bool is_written) {
    return [&visitor, is_written](auto& tensor) {
      if (tensor) visitor(*tensor, is_written);
    };
  };
  std::visit(
      [&](auto& routine) {
        for_each_read(routine, visiting(false));
        for_each_written(routine, visiting(true));
      },
      description);
}

}  // namespace

std::string_view RoutineCall::name() const {
  return std::visit([]<class Routine>(const Routine&) { return Routine::kName; }, description);
}

bool RoutineCall::can_fail() const {
  return std::visit([]<class Routine>(const Routine&) { return Routine::kCanFail; }, description);
}

void RoutineCall::for_each_tensor(
    const std::function<void(const Strided&, bool is_written)>& visitor) const {
  for_each_present(description, visitor);
}

void RoutineCall::rename_buffers(const std::function<int(int)>& read,
                                 const std::function<int(int)>& written) {
  for_each_present(description, [&](Strided& tensor, bool is_written) {
    tensor.buffer = (is_written ? written : read)(tensor.buffer);
  });
  for (int& buffer : updates) buffer = written(buffer);
}

EncodedRoutine RoutineCall::encoded() const {
  return std::visit(
      []<class Routine>(const Routine& routine) {
        // Of a BindSize the runtime needs only the tensor: it knows the symbol by its position.
        if constexpr (std::is_same_v<Routine, BindSize>) {
          return EncodedRoutine::of(routine.value);
        } else {
          return EncodedRoutine::of(routine);
        }
      },
      description);
}

}  // namespace graphopt
