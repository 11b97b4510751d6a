#include "runtime/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "support/eviction.h"

namespace graphopt::runtime {
namespace {

Pages owning(void* start, size_t bytes) {
  return {static_cast<std::byte*>(start), [bytes](std::byte* pages) { munmap(pages, bytes); }};
}

}  // namespace

Pages allocate_pages(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  madvise(start, bytes, MADV_HUGEPAGE);
  return owning(start, bytes);
}

MappedFile map_file(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) throw std::system_error(errno, std::generic_category());
  struct stat status{};
  const bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const size_t bytes = is_regular ? status.st_size : 0;
  void* start = bytes > 0 ? mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const int failure = errno;
  close(file);
  if (!is_regular) throw std::invalid_argument("it is not a regular file");
  if (start == MAP_FAILED) throw std::system_error(failure, std::generic_category());
  return {bytes > 0 ? owning(start, bytes) : nullptr, bytes};
}

void evict(std::span<const std::byte> mapped) { evict_pages(mapped.data(), mapped.size()); }

}  // namespace graphopt::runtime
