#include "support/files.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "support/descriptor.h"
#include "support/encoding.h"
#include "support/environment.h"
#include "support/eviction.h"
#include "support/file_kinds.h"
#include "support/format.h"
#include "support/leftovers.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

template <class E>
std::string read_or_fail(const fs::path& path, size_t most_bytes) {
  const Descriptor file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string bytes;
  if (const int error = file ? file.read_rest(bytes, most_bytes) : errno)
    fail<E>("cannot read {}: {}", path.string(), describe_errno(error));
  return bytes;
}

fs::path temporary_folder() {
  for (const char* name : {"TMPDIR", "TMP", "TEMP", "TEMPDIR"}) {
    if (std::string chosen = environment_variable(name); !chosen.empty()) return chosen;
  }
  return "/tmp";
}

[[noreturn]] void blame_temporary_folder(std::string_view fault) {
  fail<SystemError>("the temporary folder {} {}\n  help: name another in TMPDIR",
                    temporary_folder().string(), fault);
}

}  // namespace

std::string name_of_input(const fs::path& path) { return path == "-" ? "<stdin>" : path.string(); }

std::string read_text_file(const fs::path& path) {
  check_kind(path, kind_of_file(path), {FileKind::Empty},
             {"a text file of rules or of a target",
              "a graph is the command's first argument, and a library goes with --plugin"});
  return decode_text(read_user_file(path), name_of_input(path));
}

std::string read_user_file(const fs::path& path, size_t most_bytes) {
  return read_or_fail<InputError>(path, most_bytes);
}

bool file_starts_with(const fs::path& path, std::string_view magic) {
  std::error_code missing;
  if (!fs::is_regular_file(path, missing)) return false;
  std::string start(magic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == magic;
}

SharedBytes SharedBytes::of(std::string text) {
  const auto owner = std::make_shared<const std::string>(std::move(text));
  return {owner, *owner};
}

SharedBytes map_file(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const off_t bytes = file ? lseek(file.get(), 0, SEEK_END) : -1;
  if (bytes == 0) return {};
  void* start =
      bytes > 0 ? mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.get(), 0) : MAP_FAILED;
  if (start == MAP_FAILED) fail("cannot read {}: {}", path.string(), describe_errno(errno));
  return {std::shared_ptr<void>(start, [bytes](void* pages) { munmap(pages, bytes); }),
          {static_cast<const char*>(start), static_cast<size_t>(bytes)}};
}

void evict(std::string_view mapped) { evict_pages(mapped.data(), mapped.size()); }

std::string read_file(const fs::path& path) { return read_or_fail<SystemError>(path, SIZE_MAX); }

void write_file(const fs::path& path, std::string_view bytes) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (const int error = file ? file.write_and_close(bytes) : errno) {
    check_for_full_temporary_folder(describe_errno(error));
    fail<SystemError>("cannot write {}: {}", path.string(), describe_errno(error));
  }
}

fs::path library_directory() {
  static const char anchor = 0;
  Dl_info info{};
  invariant(dladdr(&anchor, &info) != 0, "that libgraphopt is loaded");
  return fs::weakly_canonical(info.dli_fname).parent_path();
}

void check_for_full_temporary_folder(std::string_view message) {
  for (const int error : {ENOSPC, EDQUOT}) {
    if (message.find(describe_errno(error)) != std::string_view::npos)
      blame_temporary_folder(fmt::format("is full ({})", describe_errno(error)));
  }
}

void check_temporary_folder_runs_code() {
  struct statvfs mount{};
  if (statvfs(temporary_folder().c_str(), &mount) == 0 && (mount.f_flag & ST_NOEXEC) != 0)
    blame_temporary_folder("is mounted noexec, so no library can be loaded from it");
}

TemporaryDirectory::TemporaryDirectory(const fs::path& parent) {
  std::string name = fs::absolute(parent.empty() ? temporary_folder() : parent) / "graphopt-XXXXXX";
  with_leftovers([&](Leftovers& leftovers) {
    if (mkdtemp(name.data()) == nullptr) {
      const std::string reason = describe_errno(errno);
      if (!parent.empty()) fail<SystemError>("cannot write in {}: {}", parent.string(), reason);
      check_for_full_temporary_folder(reason);
      blame_temporary_folder("cannot be used: " + reason);
    }
    leftovers.paths.insert(path_ = name);
  });
}

TemporaryDirectory::~TemporaryDirectory() {
  with_leftovers([&](Leftovers& leftovers) {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
    leftovers.paths.erase(path_);
  });
}

}  // namespace graphopt
