// Tells what a file is by its first bytes, so that a file of the wrong kind is named as what it is.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace graphopt {

enum class FileKind : uint8_t {
  Other,  // such as text
  Folder,
  Empty,
  LfsPointer,
  WebPage,
  Json,
  Compressed,
  Zip,
  Pickle,
  Safetensors,
  OtherWeights,
  Onnx,
  Library,
};

FileKind kind_of_bytes(std::string_view bytes);
// Other for a missing file, and for a pipe, since a look into it would take its first bytes.
FileKind kind_of_file(const std::filesystem::path& path);

struct Description {
  std::string_view noun;  // "a Git LFS pointer"
  std::string_view help;  // may be empty
};

// Empty for Other.
Description describe(FileKind kind);

// Throws an InputError that names the kind, unless that is Other or one of `accepted`. The error
// has the kind's own help, or else that of `expected`.
void check_kind(const std::filesystem::path& path, FileKind kind,
                std::initializer_list<FileKind> accepted, const Description& expected);

}  // namespace graphopt
