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

struct Expected {
  std::string_view noun;  // "a graph"
  std::string_view help;  // for kinds that have no better advice of their own
};

// Throws an InputError that names the kind, unless that is Other or one of `accepted`.
void check_kind(const std::filesystem::path& path, FileKind kind,
                std::initializer_list<FileKind> accepted, const Expected& expected);

}  // namespace graphopt
