#include "support/descriptor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace graphopt {

std::string describe_errno(int error) { return std::generic_category().message(error); }

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

int Descriptor::read_rest(std::string& bytes, size_t most_bytes) const {
  struct stat status{};
  if (fstat(number_, &status) == 0 && std::cmp_greater(status.st_size, most_bytes)) return EFBIG;
  bytes.reserve(status.st_size);
  std::array<char, 1 << 16> chunk{};
  for (ssize_t count = 0; (count = read(number_, chunk.data(), chunk.size())) != 0;) {
    if (count > 0) bytes.append(chunk.data(), count);
    if (count < 0 && errno != EINTR) return errno;
    if (bytes.size() > most_bytes) return EFBIG;
  }
  return 0;
}

int Descriptor::write_and_close(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(number_, bytes.data(), bytes.size());
    if (count >= 0) bytes.remove_prefix(count);
    if (count < 0 && errno != EINTR) return errno;
  }
  return close(std::exchange(number_, -1)) == 0 ? 0 : errno;
}

}  // namespace graphopt
