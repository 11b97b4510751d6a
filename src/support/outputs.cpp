#include "support/outputs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <list>
#include <map>
#include <optional>
#include <random>
#include <tuple>

#include "support/descriptor.h"
#include "support/format.h"
#include "support/leftovers.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

[[noreturn]] void fail_to_write(const fs::path& path, int error) {
  fail<SystemError>("cannot write {}: {}", path.string(), describe_errno(error));
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

// Where a chain of symbolic links ends, whether or not a file is there. It is empty for a link to
// an open file, such as /dev/stdout, since the link's text may not be that file's name.
fs::path destination(fs::path path) {
  constexpr int kLongestChain = 40;  // as in Linux
  std::error_code ignored;
  for (int links = 0; links < kLongestChain && fs::is_symlink(path, ignored); ++links) {
    if (fs::canonical(folder_of(path), ignored).string().starts_with("/proc/")) return {};
    path = folder_of(path) / fs::read_symlink(path, ignored);
  }
  return path;
}

// A file's device and inode. For one that is yet to be made, its folder's and its name.
using Identity = std::tuple<dev_t, ino_t, std::string>;

// Pipes and devices have none, since nothing in them can be overwritten.
std::optional<Identity> identify(const fs::path& path, int standard_stream) {
  struct stat status{};
  if ((path == "-" ? fstat(standard_stream, &status) : stat(path.c_str(), &status)) == 0) {
    if (!S_ISREG(status.st_mode)) return std::nullopt;
    return Identity(status.st_dev, status.st_ino, "");
  }
  const fs::path place = destination(path);
  if (stat(folder_of(place).c_str(), &status) != 0) return std::nullopt;
  return Identity(status.st_dev, status.st_ino, place.filename());
}

void check_writable(const fs::path& path) {
  if (path.empty()) fail("an output's name is empty");
  if (is_stream(path)) return;
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 && errno != ENOENT) fail_to_write(path, errno);
  if (S_ISDIR(status.st_mode)) fail_to_write(path, EISDIR);
  if (faccessat(AT_FDCWD, folder_of(destination(path)).c_str(), W_OK | X_OK, AT_EACCESS) != 0)
    fail_to_write(path, errno);
}

void write_in_place(const OutputFile& output) {
  Descriptor file(output.path == "-" ? dup(STDOUT_FILENO)
                                     : open(output.path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  if (const int error = file ? file.write_and_close(output.bytes) : errno)
    fail_to_write(output.path, error);
}

// The permissions that let no one into a new file in `folder` who cannot read `original`.
mode_t permissions_within(const fs::path& original, const fs::path& folder) {
  struct stat status{};
  struct stat parent{};
  if (is_stream(original) || stat(original.c_str(), &status) != 0 ||
      (status.st_mode & S_IROTH) != 0)
    return ACCESSPERMS;
  const bool inherits_group = stat(folder.c_str(), &parent) == 0 && (parent.st_mode & S_ISGID) != 0;
  const bool has_same_group = status.st_gid == (inherits_group ? parent.st_gid : getegid());
  return has_same_group && (status.st_mode & S_IRGRP) != 0 ? S_IRWXU | S_IRWXG : S_IRWXU;
}

// Gives `heir` the owner, group and permissions of `original`. Returns errno, or 0.
int copy_access(const fs::path& original, const fs::path& heir) {
  constexpr const char* kAccessList = "system.posix_acl_access";
  constexpr size_t kLongestAttribute = 1 << 16;
  struct stat status{};
  if (stat(original.c_str(), &status) != 0) return errno;
  // Only root can give a file away, and only a member can give it to a group.
  const bool has_group = chown(heir.c_str(), status.st_uid, status.st_gid) == 0 ||
                         chown(heir.c_str(), static_cast<uid_t>(-1), status.st_gid) == 0;
  std::string list(kLongestAttribute, '\0');
  const ssize_t length = getxattr(original.c_str(), kAccessList, list.data(), list.size());
  if (length < 0) {
    removexattr(heir.c_str(), kAccessList);  // one that the folder handed down
  } else if (setxattr(heir.c_str(), kAccessList, list.data(), length, 0) != 0) {
    return errno;
  }
  mode_t mode = status.st_mode & ACCESSPERMS;
  // Another group gets no more than everyone had.
  if (!has_group) mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
  // A file system without permissions, such as FAT, refuses to set any.
  return chmod(heir.c_str(), mode) == 0 || errno == EPERM || errno == ENOTSUP ? 0 : errno;
}

// An output's new contents, in a hidden file beside it.
class Draft {
 public:
  explicit Draft(const OutputFile& output)
      : output_(output),
        place_(destination(output.path)),
        path_(folder_of(place_) / fmt::format(".graphopt-{:x}", std::random_device()())),
        backup_(path_.string() + ".old"),
        replaces_(access(place_.c_str(), F_OK) == 0) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  ~Draft() {
    with_leftovers([&](Leftovers& leftovers) {
      for (const fs::path& own : {path_, backup_}) {
        if (leftovers.paths.erase(own) > 0) unlink(own.c_str());
      }
    });
  }

  void write() {
    mode_t mode = output_.executable ? ACCESSPERMS : DEFFILEMODE;
    for (const fs::path& original : output_.as_private_as)
      mode &= permissions_within(original, folder_of(place_));
    if (replaces_) mode = S_IRUSR | S_IWUSR;
    int number = -1;
    with_leftovers([&](Leftovers& leftovers) {
      number = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
      if (number < 0) fail_to_write(output_.path, errno);
      leftovers.paths.insert(path_);
    });
    int error = Descriptor(number).write_and_close(output_.bytes);
    if (error == 0 && replaces_) error = copy_access(place_, path_);
    if (error != 0) fail_to_write(output_.path, error);
  }

  void keep_old_file(Leftovers& leftovers) const {
    if (replaces_ && link(place_.c_str(), backup_.c_str()) == 0) leftovers.paths.insert(backup_);
  }

  void put_in_place() {
    if (rename(path_.c_str(), place_.c_str()) != 0) fail_to_write(output_.path, errno);
    is_in_place_ = true;
  }

  void undo() const {
    if (is_in_place_ && replaces_) rename(backup_.c_str(), place_.c_str());
    if (is_in_place_ && !replaces_) unlink(place_.c_str());
  }

 private:
  const OutputFile& output_;
  fs::path place_;
  fs::path path_;
  fs::path backup_;
  bool replaces_;
  bool is_in_place_ = false;
};

}  // namespace

bool is_stream(const fs::path& path) {
  std::error_code missing;
  return path == "-" || fs::is_other(path, missing) || destination(path).empty();
}

void check_outputs(const std::vector<fs::path>& outputs, const std::vector<fs::path>& inputs) {
  std::map<Identity, fs::path> read;
  for (const fs::path& input : inputs) {
    if (const auto identity = identify(input, STDIN_FILENO)) read.emplace(*identity, input);
  }
  std::map<Identity, fs::path> written;
  for (const fs::path& output : outputs) {
    check_writable(output);
    const auto identity = identify(output, STDOUT_FILENO);
    if (!identity) continue;
    const auto refuse = [&](std::string_view fault, const fs::path& other) {
      fail("{}{}\n  help: give the output another name", fault,
           other == output ? "" : fmt::format(", since {} is the same file", other.string()));
    };
    if (read.contains(*identity))
      refuse(output.string() + " is both an input and the output", read.at(*identity));
    const auto [first, is_first] = written.emplace(*identity, output);
    if (!is_first && !(is_stream(output) && is_stream(first->second)))
      refuse("two things would be written to " + output.string(), first->second);
  }
}

void replace_files(const std::vector<OutputFile>& files) {
  // Streams come first, because a closed pipe ends the program before it can remove a draft.
  for (const OutputFile& file : files) {
    if (is_stream(file.path)) write_in_place(file);
  }
  std::list<Draft> drafts;
  for (const OutputFile& file : files) {
    if (!is_stream(file.path)) drafts.emplace_back(file).write();
  }
  with_leftovers([&](Leftovers& leftovers) {
    try {
      for (Draft& draft : drafts) {
        if (&draft != &drafts.back()) draft.keep_old_file(leftovers);
        draft.put_in_place();
      }
    } catch (const SystemError&) {
      for (const Draft& draft : drafts) draft.undo();
      throw;
    }
  });
}

}  // namespace graphopt
