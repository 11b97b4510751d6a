#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace graphopt {

inline constexpr std::string_view kElfMagic = "\177ELF";

// For messages: the path, or "<stdin>" for "-".
std::string name_of_input(const std::filesystem::path& path);

// Reads a rule file or a target file that the user named, as UTF-8. "-" is standard input.
std::string read_text_file(const std::filesystem::path& path);

// Reads any file that the user named, as it is.
std::string read_user_file(const std::filesystem::path& path, size_t most_bytes = size_t{2} << 30);
// False for a pipe, since a look into it would take its first bytes.
bool file_starts_with(const std::filesystem::path& path, std::string_view magic);

// Bytes that may be too many to copy.
struct SharedBytes {
  std::shared_ptr<const void> owner;
  std::string_view view;

  static SharedBytes of(std::string text);
};

// The mapping outlasts the file's removal.
SharedBytes map_file(const std::filesystem::path& path);
// Takes the pages that lie wholly in a part of such a mapping out of resident memory.
void evict(std::string_view mapped);

std::string read_file(const std::filesystem::path& path);
// For a file in the temporary folder. The user's files are written by outputs.h.
void write_file(const std::filesystem::path& path, std::string_view bytes);

// The folder that holds libgraphopt, and with it the runtime and the sources of the parts.
std::filesystem::path library_directory();

// Throws a SystemError that names the temporary folder, if a failure's message says it is full.
void check_for_full_temporary_folder(std::string_view message);
// Throws one if no library can be loaded from there.
void check_temporary_folder_runs_code();

// A private folder that goes with this object, or with a signal: see leftovers.h.
class TemporaryDirectory {
 public:
  // By default among the system's temporary files.
  explicit TemporaryDirectory(const std::filesystem::path& parent = {});
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace graphopt
