#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace graphopt {

inline constexpr std::string_view kElfMagic = "\177ELF";

// Reads a file that the user named, as UTF-8. "-" is standard input.
std::string read_text_file(const std::filesystem::path& path);

// The same as it is.
std::string read_user_file(const std::filesystem::path& path, size_t most_bytes = size_t{2} << 30);
// False for a pipe, since a look into it would take its first bytes.
bool file_starts_with(const std::filesystem::path& path, std::string_view magic);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view bytes);

// Replaces `path` whole or not at all. "-" is standard output.
void replace_file(const std::filesystem::path& path, std::string_view bytes,
                  bool executable = false);

// The folder that holds libgraphopt, and with it the runtime and the libtorch bridge.
std::filesystem::path library_directory();

// Loads for good one of the libraries there, which bring in libtorch.
void* load_companion(const char* file);

// A private folder that goes with this object.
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
