#include "libtorch/parts.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <future>

#include "support/cache.h"
#include "support/descriptor.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt::libtorch {
namespace fs = std::filesystem;
namespace {

// Room for the parts of several releases of PyTorch. GRAPHOPT_CACHE_MIB does not apply, since a
// part takes far longer to build than a kernel.
constexpr uintmax_t kMostCachedBytes = 512 << 20;

Cache user_cache() { return Cache::of_user("parts"); }

// The Python package passes on at once the lines that start so.
void announce(const std::string& message) {
  std::fputs(fmt::format("[graphopt] {}\n", message).c_str(), stderr);
}

// Where `install` keeps parts.
Cache installation_cache() {
  return Cache((library_directory() / GRAPHOPT_BUILT_PARTS).lexically_normal());
}

// Empty unless CMake built this part, and for this PyTorch.
fs::path prebuilt_file(const Part& part, const Installation& torch) {
  const fs::path file = library_directory() / "graphopt/prebuilt" / part.prebuilt_file;
  std::error_code missing;
  return fs::exists(file, missing) && was_configured(torch) ? file : fs::path();
}

// Empty if it has not been built.
std::string find_built(const Part& part, const Installation& torch) {
  if (const fs::path file = prebuilt_file(part, torch); !file.empty()) return read_file(file);
  const std::string key = fingerprint(part, torch);
  if (auto image = installation_cache().find(key)) return *std::move(image);
  return user_cache().find(key).value_or("");
}

void announce_start(const std::vector<std::string>& names, const Installation& torch) {
  std::string list = names.back();
  if (names.size() > 1)
    list = fmt::format("{} and {}", fmt::join(names.begin(), names.end() - 1, ", "), list);
  if (torch.release > kNewestTried) {
    announce(fmt::format("warning: PyTorch {} is newer than {}.{}, the last that was tried",
                         torch.version, kNewestTried.major, kNewestTried.minor));
  }
  announce(fmt::format("building {} for PyTorch {}; this happens once, and takes about a minute",
                       list, torch.version));
}

void build_missing(const std::vector<Part>& parts, const Installation& torch, const Cache& cache,
                   std::vector<std::string>& images) {
  std::vector<size_t> missing;
  std::vector<std::string> names;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!images[i].empty()) continue;
    missing.push_back(i);
    names.push_back(parts[i].name);
  }
  announce_start(names, torch);
  const auto start = std::chrono::steady_clock::now();
  const auto seconds = [&] {
    return (std::chrono::steady_clock::now() - start) / std::chrono::seconds(1);
  };
  std::vector<std::future<void>> builds;
  builds.reserve(missing.size());
  for (const size_t i : missing) {
    builds.push_back(std::async(std::launch::async, [&, i] {
      images[i] = build(parts[i], torch);
      cache.store(fingerprint(parts[i], torch), images[i]);
      announce(fmt::format("built {} in {} s", parts[i].name, seconds()));
    }));
  }
  for (std::future<void>& running : builds) {
    while (running.wait_for(std::chrono::seconds(15)) == std::future_status::timeout)
      announce(fmt::format("still building, after {} s", seconds()));
    running.get();
  }
}

// From memory, so that neither a cache that is trimmed nor a noexec mount is in the way.
void* load(const Part& part) {
  const Installation& torch = require();
  fs::path file = prebuilt_file(part, torch);
  if (file.empty()) {
    // It stays open: dlopen would take a later file with the same number for this one.
    const int memory = memfd_create(part.prebuilt_file.c_str(), MFD_CLOEXEC);
    const int error =
        memory < 0 ? errno : Descriptor(dup(memory)).write_and_close(obtain({part})[0]);
    if (error != 0) fail<SystemError>("cannot load {}: {}", part.name, describe_errno(error));
    file = fs::canonical("/proc/self/fd") / std::to_string(memory);
  }
  void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    fail<SystemError>(
        "cannot load {} with PyTorch {} from {}: {}\n  help: to build it again, delete {} and {}",
        part.name, torch.version, torch.folder.string(), dlerror(), user_cache().folder().string(),
        installation_cache().folder().string());
  }
  return handle;
}

}  // namespace

std::vector<std::string> obtain(const std::vector<Part>& parts) {
  const Installation& torch = require();
  std::vector<std::string> images(parts.size());
  const auto find_all = [&] {
    for (size_t i = 0; i < parts.size(); ++i) {
      if (images[i].empty()) images[i] = find_built(parts[i], torch);
    }
    return std::ranges::none_of(images, &std::string::empty);
  };
  if (find_all()) return images;
  const Cache cache = user_cache();
  if (!cache.fault().empty())
    announce(fmt::format("warning: what is built cannot be kept, since {}", cache.fault()));
  const Descriptor lock =
      cache.lock([] { announce("waiting for another process, which is building for PyTorch"); });
  if (!find_all()) build_missing(parts, torch, cache, images);
  cache.trim(kMostCachedBytes);
  return images;
}

fs::path install(const std::vector<Part>& parts) {
  const Installation& torch = require();
  const std::vector<std::string> images = obtain(parts);
  const Cache installed = installation_cache();
  const Cache cached = user_cache();
  fs::path folder = library_directory() / "graphopt/prebuilt";
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!prebuilt_file(parts[i], torch).empty()) continue;
    const std::string key = fingerprint(parts[i], torch);
    std::error_code read_only;
    fs::create_directories(installed.folder(), read_only);
    if (!installed.find(key)) installed.store(key, images[i]);
    folder = installed.find(key) ? installed.folder() : cached.folder();
    if (folder == cached.folder() && !cached.find(key)) {
      fail<SystemError>("cannot keep {} in {} or in the cache\n  help: set GRAPHOPT_CACHE_DIR",
                        parts[i].name, installed.folder().string());
    }
  }
  return folder;
}

void* bridge_function(const char* name) {
  static void* const library = load(bridge());
  return dlsym(library, name);
}

void* readers_function(const char* name) {
  static void* const library = load(readers());
  return dlsym(library, name);
}

}  // namespace graphopt::libtorch

void* graphopt_bridge_function(const char* name, graphopt_error* error) try {
  return graphopt::libtorch::bridge_function(name);
} catch (const std::exception& failure) {
  std::snprintf(error->message, sizeof error->message, "%s", failure.what());
  return nullptr;
}
