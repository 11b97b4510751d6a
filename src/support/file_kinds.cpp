#include "support/file_kinds.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <utility>

#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace fs = std::filesystem;
using namespace std::string_view_literals;
namespace {

constexpr std::array<std::pair<std::string_view, FileKind>, 14> kSignatures = {{
    {"version https://git-lfs", FileKind::LfsPointer},
    {"<!DOCTYPE html", FileKind::WebPage},
    {"<!doctype html", FileKind::WebPage},
    {"<html", FileKind::WebPage},
    {"{", FileKind::Json},
    {"\x1f\x8b", FileKind::Compressed},          // gzip
    {"\3757zXZ", FileKind::Compressed},          // xz
    {"\x28\xb5\x2f\xfd", FileKind::Compressed},  // zstd
    {"PK\x03\x04", FileKind::Zip},
    {"\x80", FileKind::Pickle},
    {"GGUF", FileKind::OtherWeights},
    {"\x89HDF", FileKind::OtherWeights},
    {"\x93NUMPY", FileKind::OtherWeights},
    {kElfMagic, FileKind::Library},
}};

// A header's length in 8 bytes, of which the upper four are zero, and then JSON.
bool is_safetensors(std::string_view bytes) {
  return bytes.size() > 8 && bytes.substr(4, 5) == "\0\0\0\0{"sv;
}

// A protobuf whose first field is a small number, ONNX's version, and then another of its fields.
bool is_onnx(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x08' && static_cast<uint8_t>(bytes[1]) < 64 &&
         "\x12\x1a\x22\x28\x32\x3a\x42"sv.find(bytes[2]) != std::string_view::npos;
}

}  // namespace

Description describe(FileKind kind) {
  switch (kind) {
    case FileKind::Folder:
      return {"a folder"};
    case FileKind::Empty:
      return {"empty", "make or fetch it again"};
    case FileKind::LfsPointer:
      return {"a Git LFS pointer", "fetch the file itself with 'git lfs pull'"};
    case FileKind::WebPage:
      return {"a web page", "download the file itself, not the page that shows it"};
    case FileKind::Json:
      return {"JSON"};
    case FileKind::Compressed:
      return {"a compressed file", "decompress it first"};
    case FileKind::Zip:
      return {"a zip archive, such as torch.save or torch.export.save writes"};
    case FileKind::Pickle:
      return {"a pickle, such as torch.save writes"};
    case FileKind::Safetensors:
      return {"a safetensors file of bare weights"};
    case FileKind::OtherWeights:
      return {"a GGUF, HDF5 or NumPy file of bare weights"};
    case FileKind::Onnx:
      return {"an ONNX model"};
    case FileKind::Library:
      return {"a compiled library"};
    case FileKind::Other:
      break;
  }
  return {};
}

FileKind kind_of_bytes(std::string_view bytes) {
  if (bytes.empty()) return FileKind::Empty;
  // This comes first, because the length that starts a safetensors file may look like any
  // signature.
  if (is_safetensors(bytes)) return FileKind::Safetensors;
  for (const auto& [signature, kind] : kSignatures) {
    if (bytes.starts_with(signature)) return kind;
  }
  return is_onnx(bytes) ? FileKind::Onnx : FileKind::Other;
}

FileKind kind_of_file(const fs::path& path) {
  std::error_code missing;
  if (path == "-") return FileKind::Other;
  if (fs::is_directory(path, missing)) return FileKind::Folder;
  if (!fs::is_regular_file(path, missing)) return FileKind::Other;
  std::ifstream file(path, std::ios::binary);
  if (!file) return FileKind::Other;
  std::array<char, 32> start{};
  file.read(start.data(), start.size());
  return kind_of_bytes({start.data(), static_cast<size_t>(file.gcount())});
}

void check_kind(const fs::path& path, FileKind kind, std::initializer_list<FileKind> accepted,
                const Description& expected) {
  if (kind == FileKind::Other || std::ranges::count(accepted, kind) > 0) return;
  const Description found = describe(kind);
  fail("{}: {} is {}, not {}\n  help: {}", name_of_input(path),
       kind == FileKind::Empty ? "the file" : "this", found.noun, expected.noun,
       found.help.empty() ? expected.help : found.help);
}

}  // namespace graphopt
