// An entry is its whole key, the value, and a checksum of the value. So neither a collision of file
// names nor a damaged file can give a wrong value.
#include "support/cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <vector>

#include "support/files.h"
#include "support/format.h"
#include "support/outputs.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

constexpr size_t kChecksumLength = 16;
constexpr uintmax_t kDefaultMebibytes = 1024;

std::string checksum(std::string_view bytes) {
  return fmt::format("{:016x}", std::hash<std::string_view>()(bytes));
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

// As in python/graphopt/_compiler.py.
fs::path cache_root() {
  if (std::string chosen = setting("GRAPHOPT_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string caches = setting("XDG_CACHE_HOME"); !caches.empty())
    return fs::path(caches) / "graphopt";
  const std::string home = setting("HOME");
  return home.empty() ? fs::path() : fs::path(home) / ".cache/graphopt";
}

uintmax_t byte_limit() {
  const std::string text = setting("GRAPHOPT_CACHE_MIB");
  if (text.empty()) return kDefaultMebibytes << 20;
  uint32_t mebibytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mebibytes);
  if (error != std::errc() || *end != '\0')
    fail("GRAPHOPT_CACHE_MIB must be a whole number, not '{}'", text);
  return uintmax_t{mebibytes} << 20;
}

}  // namespace

Cache::Cache() {
  const fs::path root = cache_root();
  if (root.empty()) return;
  const fs::path folder = root / fmt::format("user-{}", geteuid());
  std::error_code ignored;
  fs::create_directories(root, ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  if (stat(folder.c_str(), &status) == 0 && status.st_uid == geteuid() &&
      (status.st_mode & (S_IWGRP | S_IWOTH)) == 0)
    folder_ = folder;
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

void Cache::trim() const {
  struct File {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  const uintmax_t limit = byte_limit();
  std::vector<File> files;
  uintmax_t total = 0;
  std::error_code failure;
  for (fs::directory_iterator entry(folder_, failure);
       !failure && entry != fs::directory_iterator(); entry.increment(failure)) {
    // Another process may be trimming too.
    std::error_code gone;
    const File file{entry->last_write_time(gone), entry->file_size(gone), entry->path()};
    if (gone) continue;
    total += files.emplace_back(file).bytes;
  }
  std::ranges::sort(files, {}, &File::used);
  for (auto oldest = files.begin(); total > limit; total -= oldest++->bytes)
    fs::remove(oldest->path, failure);
}

}  // namespace graphopt
