// Memory outside the arena, for the tensors that an op in libtorch gives or may keep. Each has
// reference-counted storage of its own, so that it need not be copied.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>

struct GraphoptTorchStore;

namespace graphopt::runtime {

// It lives for one forward or backward call. Tensors go by AllocationEntry::held.
class Holder {
 public:
  Holder() = default;
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  virtual ~Holder() = default;

  // Whether the caller keeps what is held from forward to backward. If not, the arena must.
  [[nodiscard]] virtual bool lasts() const = 0;
  // The tensor's storage, which is allocated if it has none yet.
  virtual char* hold(int tensor, int64_t bytes) = 0;
  virtual void drop(int tensor) = 0;
  [[nodiscard]] virtual GraphoptTorchStore* store() const = 0;
};

std::unique_ptr<Holder> open_torch_holder(int count, DLDevice device);

}  // namespace graphopt::runtime
