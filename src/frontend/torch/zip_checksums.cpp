// The offsets are those of the ZIP specification, section 4.3.
#include "frontend/torch/zip_checksums.h"

#include <c10/util/Exception.h>
#include <caffe2/serialize/crc_alt.h>
#include <caffe2/serialize/file_adapter.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <map>

#include "support/format.h"

namespace graphopt::readers {
namespace {

[[noreturn]] void fail_as_damaged(std::string_view fault) {
  fail("the archive is damaged: {}\n  help: copy it or save it again", fault);
}

template <class T>
T field(std::string_view bytes, size_t at) {
  if (at > bytes.size() || sizeof(T) > bytes.size() - at) fail_as_damaged("its index ends early");
  T value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value, at);
  return value;
}

std::string read_central_directory(const std::filesystem::path& path) {
  constexpr size_t kLongestEnd =
      22 + 0xffff + 20;  // the end record, a comment, and Zip64's locator
  const caffe2::serialize::FileAdapter file(path.string());
  const auto read = [&](uint64_t start, uint64_t size) {
    if (start > file.size() || size > file.size() - start) fail_as_damaged("its index ends early");
    std::string bytes(size, '\0');
    file.read(start, bytes.data(), size);
    return bytes;
  };
  const size_t tail_size = std::min(file.size(), kLongestEnd);
  const std::string tail = read(file.size() - tail_size, tail_size);
  const size_t end = tail.rfind("PK\5\6", tail.size() - 22);
  if (end == std::string::npos) fail_as_damaged("it has no index");
  if (end < 20 || tail.compare(end - 20, 4, "PK\6\7") != 0)
    return read(field<uint32_t>(tail, end + 16), field<uint32_t>(tail, end + 12));
  const std::string end64 = read(field<uint64_t>(tail, end - 12), 56);
  return read(field<uint64_t>(end64, 48), field<uint64_t>(end64, 40));
}

// By the records' names, which leave out the folder that holds them all.
std::map<std::string, uint32_t> stored_checksums(const std::filesystem::path& path) {
  constexpr size_t kFixedBytes = 46;
  const std::string entries = read_central_directory(path);
  std::map<std::string, uint32_t> checksums;
  for (size_t at = 0; at + kFixedBytes <= entries.size();) {
    const size_t name_size = field<uint16_t>(entries, at + 28);
    const std::string name = entries.substr(at + kFixedBytes, name_size);
    checksums.emplace(name.substr(name.find('/') + 1), field<uint32_t>(entries, at + 16));
    at += kFixedBytes + name_size + field<uint16_t>(entries, at + 30) +
          field<uint16_t>(entries, at + 32);
  }
  return checksums;
}

}  // namespace

void check_checksums(const Archive& archive) {
  for (const auto& [name, stored] : stored_checksums(archive.path())) {
    // Zero is for a folder, an empty record, or one that PyTorch was told to give no checksum.
    if (stored == 0 || !archive.has(name)) continue;
    try {
      const auto [data, size] = archive.reader().getRecord(name);
      if (crc32_fast(data.get(), size) != stored) fail_as_damaged(name + " fails its checksum");
    } catch (const c10::Error&) {
      fail_as_damaged(name + " cannot be unpacked");
    }
  }
}

}  // namespace graphopt::readers
