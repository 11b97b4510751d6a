#include "codegen/held_buffers.h"

namespace graphopt {
namespace {

struct History {
  std::optional<Phase> first_written;
  bool is_torchs = false;  // libtorch gives it, or may keep it
  bool may_be_kept = false;
  bool must_stay_in_arena = false;
};

}  // namespace

std::vector<bool> find_held_buffers(const std::vector<Buffer>& buffers,
                                    const std::vector<Launch>& launches) {
  std::vector<History> histories(buffers.size());
  for (const Launch& launch : launches) {
    const auto* call = std::get_if<RoutineCall>(&launch.work);
    const bool is_torch = call != nullptr && call->is<Routines::TorchCall>();
    const Accesses touched =
        std::visit([](const auto& work) { return accesses(work); }, launch.work);
    for (const int buffer : touched.reads)
      histories[buffer].must_stay_in_arena |= is_torch && !histories[buffer].first_written;
    for (const int buffer : touched.writes) {
      History& history = histories[buffer];
      history.is_torchs |= is_torch && !history.first_written;
      history.first_written = history.first_written.value_or(launch.phase);
      // Whoever keeps it must see no change, and neither must a backward that runs again.
      history.must_stay_in_arena |= history.may_be_kept || history.first_written != launch.phase ||
                                    (is_torch && call->only_starts);
    }
    if (!is_torch || !call->may_keep_operands) continue;
    for (const int buffer : touched.reads)
      histories[buffer].is_torchs = histories[buffer].may_be_kept = true;
  }
  std::vector<bool> is_held;
  for (size_t i = 0; const Buffer& buffer : buffers) {
    const History& history = histories[i++];
    is_held.push_back(buffer.kind == Buffer::Kind::Temporary && !buffer.is_frozen &&
                      history.is_torchs && !history.must_stay_in_arena);
  }
  return is_held;
}

}  // namespace graphopt
