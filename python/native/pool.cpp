#include "pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <mutex>
#include <unordered_map>

namespace graphopt::python {
namespace {

constexpr size_t smallest_block = size_t{64} << 10;
constexpr size_t huge_page = size_t{2} << 20;
constexpr size_t largest_block = size_t{1} << 60;

size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Eight sizes to an octave, so that a block fits the next, slightly larger shape too.
size_t block_size(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 8;
  return round_up(bytes, bytes >= 4 * huge_page ? std::max(step, huge_page) : step);
}

void* map_block(size_t size) {
  // Only an aligned range can be backed by huge pages.
  const size_t slack = size >= huge_page ? huge_page : 0;
  void* mapping =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  if (slack == 0) return mapping;
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const size_t head = round_up(address, huge_page) - address;
  char* block = static_cast<char*>(mapping) + head;
  if (head != 0) munmap(mapping, head);
  munmap(block + size, slack - head);
  madvise(block, size, MADV_HUGEPAGE);
  return block;
}

class Pool final : public c10::Allocator {
 public:
  // Never destroyed, because tensors may outlive every static object.
  static Pool& instance() {
    static auto* const pool = new Pool;
    return *pool;
  }

  static void release(void* block) { instance().put_back(block); }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < smallest_block) return c10::GetCPUAllocator()->allocate(bytes);
    void* block = bytes < largest_block ? take(block_size(bytes)) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, block, "graphopt could not allocate ", bytes, " bytes");
    return {block, block, release, c10::kCPU};
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    shrink_to(0);
    peak_bytes_ = used_bytes_;
  }

 private:
  struct Idle {
    void* block;
    uint64_t since;
  };

  Pool() {
    // A data loader may fork while another thread allocates.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t size) {
    const std::scoped_lock lock(mutex_);
    void* block = nullptr;
    if (const auto fit = idle_.lower_bound(size); fit != idle_.end() && fit->first <= 2 * size) {
      size = fit->first;
      block = fit->second.block;
      idle_bytes_ -= size;
      idle_.erase(fit);
    } else {
      const size_t needed = used_bytes_ + size;
      shrink_to(2 * std::max(peak_bytes_, needed) - needed);
      block = map_block(size);
      if (block == nullptr) {
        shrink_to(0);
        block = map_block(size);
      }
      if (block == nullptr) return nullptr;
    }
    sizes_in_use_.emplace(block, size);
    used_bytes_ += size;
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return block;
  }

  void put_back(void* block) {
    const std::scoped_lock lock(mutex_);
    const size_t size = sizes_in_use_.extract(block).mapped();
    used_bytes_ -= size;
    idle_bytes_ += size;
    // Among equal sizes the latest comes first, since it may still be in the cache.
    idle_.emplace_hint(idle_.lower_bound(size), size, Idle{block, clock_++});
  }

  // Unmaps the blocks that have been idle longest.
  void shrink_to(size_t bytes) {
    while (idle_bytes_ > bytes) {
      const auto oldest =
          std::ranges::min_element(idle_, {}, [](const auto& entry) { return entry.second.since; });
      munmap(oldest->second.block, oldest->first);
      idle_bytes_ -= oldest->first;
      idle_.erase(oldest);
    }
  }

  std::mutex mutex_;
  std::multimap<size_t, Idle> idle_;
  std::unordered_map<void*, size_t> sizes_in_use_;
  size_t idle_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace

c10::Allocator& pooled_allocator() { return Pool::instance(); }

bool is_pooled(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == Pool::release;
}

void trim_pool() { Pool::instance().trim(); }

}  // namespace graphopt::python
