// Shared by the compiler, the runtime and the Python extension.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace graphopt {

// Takes the pages that lie wholly in a part of a read-only mapping out of resident memory. Reading
// them brings them back.
inline void evict_pages(const void* start, size_t bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t head = -reinterpret_cast<uintptr_t>(start) % page;
  if (bytes < head + page) return;
  madvise(static_cast<char*>(const_cast<void*>(start)) + head, (bytes - head) / page * page,
          MADV_DONTNEED);
}

}  // namespace graphopt
