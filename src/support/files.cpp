#include "support/files.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <random>
#include <system_error>

#include "graphopt/version.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

std::string describe(int error) { return std::generic_category().message(error); }

// These two return errno, or 0.
int read_all(const fs::path& path, off_t most_bytes, std::string& bytes) {
  const int file = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return errno;
  struct stat status{};
  int error = fstat(file, &status) == 0 && status.st_size > most_bytes ? EFBIG : 0;
  if (error == 0) bytes.reserve(status.st_size);
  std::array<char, 1 << 16> chunk{};
  for (ssize_t count = 0; error == 0 && (count = read(file, chunk.data(), chunk.size())) != 0;) {
    if (count > 0) bytes.append(chunk.data(), count);
    if (count < 0 && errno != EINTR) error = errno;
    if (std::ssize(bytes) > most_bytes) error = EFBIG;
  }
  close(file);
  return error;
}

int write_all(const fs::path& path, std::string_view bytes, mode_t mode) {
  const int file = path == "-" ? dup(STDOUT_FILENO)
                               : open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);
  if (file < 0) return errno;
  int error = 0;
  while (!bytes.empty() && error == 0) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      error = errno;
    }
  }
  return close(file) != 0 && error == 0 ? errno : error;
}

template <class E>
std::string read_or_fail(const fs::path& path, off_t most_bytes) {
  std::string bytes;
  if (const int error = read_all(path, most_bytes, bytes)) {
    fail<E>("cannot read {}: {}", path.string(), describe(error));
  }
  return bytes;
}

}  // namespace

std::string read_text_file(const fs::path& path) { return decode_text(read_user_file(path)); }

std::string read_user_file(const fs::path& path, size_t most_bytes) {
  return read_or_fail<InputError>(path,
                                  static_cast<off_t>(std::min<size_t>(most_bytes, INT64_MAX)));
}

bool file_starts_with(const fs::path& path, std::string_view magic) {
  std::error_code missing;
  if (!fs::is_regular_file(path, missing)) return false;
  std::string start(magic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == magic;
}

std::string read_file(const fs::path& path) {
  return read_or_fail<SystemError>(path, std::numeric_limits<off_t>::max());
}

void write_file(const fs::path& path, std::string_view bytes) {
  if (const int error = write_all(path, bytes, 0666)) {
    fail<SystemError>("cannot write {}: {}", path.string(), describe(error));
  }
}

void replace_file(const fs::path& path, std::string_view bytes, bool executable) {
  std::error_code ignored;
  // Renaming over /dev/null or a pipe would replace the device itself.
  if (path == "-" || fs::is_other(fs::status(path, ignored))) return write_file(path, bytes);

  const fs::path target = fs::is_symlink(path, ignored) && fs::exists(path, ignored)
                              ? fs::canonical(path, ignored)
                              : path;
  const fs::path draft =
      target.parent_path() / fmt::format(".graphopt-{:x}", std::random_device()());
  int error = write_all(draft, bytes, executable ? 0777 : 0666);
  if (error == 0 && rename(draft.c_str(), target.c_str()) != 0) error = errno;
  if (error != 0) {
    fs::remove(draft, ignored);
    fail<SystemError>("cannot write {}: {}", path.string(), describe(error));
  }
}

fs::path library_directory() {
  static const char anchor = 0;
  Dl_info info{};
  invariant(dladdr(&anchor, &info) != 0, "that libgraphopt is loaded");
  return fs::weakly_canonical(info.dli_fname).parent_path();
}

void* load_companion(const char* file) {
  void* handle = dlopen((library_directory() / file).c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (handle == nullptr) {
    fail<SystemError>("cannot load libtorch: {}\n  note: graphopt was built against PyTorch {}",
                      dlerror(), torch_version());
  }
  return handle;
}

TemporaryDirectory::TemporaryDirectory(const fs::path& parent) {
  std::error_code error;
  std::string name =
      ((parent.empty() ? fs::temp_directory_path(error) : parent) / "graphopt-XXXXXX").string();
  if (error || mkdtemp(name.data()) == nullptr) {
    fail<SystemError>("cannot create a temporary folder: {}",
                      error ? error.message() : describe(errno));
  }
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace graphopt
