// What stands in for the tangent of an output that got no gradient.
#pragma once

#include <dlpack/dlpack.h>
#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace graphopt::runtime {

inline bool is_absent(const DLTensor& tangent) {
  return tangent.data == nullptr && tangent.dtype.bits == 0;
}

// Pages that are only read all map to the system's one page of zeros, so they take no memory.
class Zeros {
 public:
  explicit Zeros(size_t bytes) : bytes_(bytes) {
    if (bytes == 0) return;
    data_ = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    madvise(data_, bytes, MADV_HUGEPAGE);
  }
  Zeros(const Zeros&) = delete;
  Zeros& operator=(const Zeros&) = delete;
  ~Zeros() {
    if (data_ != nullptr) munmap(data_, bytes_);
  }

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  size_t bytes_;
};

}  // namespace graphopt::runtime
