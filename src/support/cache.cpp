// An entry is its whole key, the value, and a checksum of the value. So neither a collision of file
// names nor a damaged file can give a wrong value.
#include "support/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <vector>

#include "support/environment.h"
#include "support/files.h"
#include "support/format.h"
#include "support/outputs.h"
#include "support/stable_hash.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

constexpr size_t kChecksumLength = 16;
constexpr uintmax_t kDefaultMebibytes = 1024;

std::string checksum(std::string_view bytes) { return fmt::format("{:016x}", stable_hash(bytes)); }

fs::path cache_root() {
  if (std::string chosen = environment_variable("GRAPHOPT_CACHE_DIR"); !chosen.empty())
    return chosen;
  if (const std::string caches = environment_variable("XDG_CACHE_HOME"); !caches.empty())
    return fs::path(caches) / "graphopt";
  const std::string home = environment_variable("HOME");
  return home.empty() ? fs::path() : fs::path(home) / ".cache/graphopt";
}

// Returns what is wrong, or nothing.
std::string make_private_folder(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  struct stat status{};
  if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) ||
      stat(folder.c_str(), &status) != 0)
    return fmt::format("{} cannot be made: {}", folder.string(), describe_errno(errno));
  if (status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    return fmt::format("others can write to {}", folder.string());
  return "";
}

}  // namespace

Cache Cache::of_user(const std::string& subfolder) {
  const fs::path root = cache_root();
  const fs::path own = root / fmt::format("user-{}", geteuid());
  std::string fault =
      root.empty() ? "neither HOME nor GRAPHOPT_CACHE_DIR is set" : make_private_folder(own);
  if (fault.empty() && !subfolder.empty()) fault = make_private_folder(own / subfolder);
  Cache cache(fault.empty() ? own / subfolder : fs::path());
  cache.fault_ = std::move(fault);
  return cache;
}

uintmax_t Cache::chosen_limit() {
  const std::string text = environment_variable("GRAPHOPT_CACHE_MIB");
  if (text.empty()) return kDefaultMebibytes << 20;
  uint32_t mebibytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mebibytes);
  if (error != std::errc() || *end != '\0')
    fail("GRAPHOPT_CACHE_MIB must be a whole number, not '{}'", text);
  return uintmax_t{mebibytes} << 20;
}

fs::path Cache::path_of(std::string_view key) const { return folder_ / (checksum(key) + ".entry"); }

std::optional<std::string> Cache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  std::string entry;
  try {
    entry = read_file(path_of(key));
  } catch (const SystemError&) {
    return std::nullopt;
  }
  if (entry.size() < key.size() + kChecksumLength || !entry.starts_with(key)) return std::nullopt;
  std::string value = entry.substr(key.size(), entry.size() - key.size() - kChecksumLength);
  if (!entry.ends_with(checksum(value))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
  return value;
}

void Cache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  try {
    replace_files({{path_of(key), fmt::format("{}{}{}", key, value, checksum(value))}});
  } catch (const SystemError&) {
    return;  // A full disk costs only time.
  }
}

void Cache::trim(uintmax_t most_bytes) const {
  struct File {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<File> files;
  uintmax_t total = 0;
  std::error_code failure;
  for (fs::directory_iterator entry(folder_, failure);
       !failure && entry != fs::directory_iterator(); entry.increment(failure)) {
    // A subfolder has no size, and another process may have removed a file meanwhile.
    std::error_code gone;
    const File file{entry->last_write_time(gone), entry->file_size(gone), entry->path()};
    if (gone || file.bytes == 0) continue;  // The lock is empty, and must stay.
    total += files.emplace_back(file).bytes;
  }
  std::ranges::sort(files, {}, &File::used);
  for (auto oldest = files.begin(); total > most_bytes; total -= oldest++->bytes)
    fs::remove(oldest->path, failure);
}

Descriptor Cache::lock(const std::function<void()>& before_waiting) const {
  // NFS locks only a file that is open for writing. Where locking fails, work is merely repeated.
  const int file =
      folder_.empty() ? -1 : open((folder_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    before_waiting();
    while (flock(file, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  return Descriptor(file);
}

}  // namespace graphopt
