#include "format/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "support/format.h"

namespace graphopt {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr const char* kMetadata = "__metadata__";
constexpr const char* kHelp =
    "help: copy it again in binary mode; a transfer that is cut short or converts line ends does "
    "this";

struct Range {
  int64_t start;
  int64_t end;
  std::string name;
};

Range range_of(const std::string& name, const Json& entry) {
  const Json& offsets = as_array(member(entry, "data_offsets"), "\"data_offsets\"");
  if (offsets.size() != 2) fail("\"data_offsets\" must be a start and an end");
  Range range{as_integer(offsets[0], "an offset"), as_integer(offsets[1], "an offset"), name};
  if (range.start < 0 || range.end < range.start)
    fail("{} is not a range of bytes", offsets.dump());
  return range;
}

void check_coverage(std::vector<Range> ranges, int64_t data_bytes) {
  std::ranges::sort(ranges, {},
                    [](const Range& range) { return std::pair(range.start, range.end); });
  Range last{0, 0, ""};
  for (const Range& range : ranges) {
    if (range.start < last.end) fail("it is damaged: '{}' overlaps '{}'", range.name, last.name);
    if (range.start > last.end) {
      fail("it is damaged: the {} bytes before '{}' belong to no tensor", range.start - last.end,
           range.name);
    }
    last = range;
  }
  if (last.end != data_bytes) {
    fail("it is {}: its header describes {} bytes of tensors, but {} follow\n  {}",
         last.end > data_bytes ? "truncated" : "damaged", last.end, data_bytes, kHelp);
  }
}

}  // namespace

const char* safetensors_name(DType dtype) {
  // In the order of DType.
  constexpr std::array kNames = {"BOOL", "U8",   "I8",  "I16", "I32",     "I64",
                                 "F16",  "BF16", "F32", "F64", "U16",     "U32",
                                 "U64",  "",     "C64", "",    "F8_E4M3", "F8_E5M2"};
  return kNames.at(static_cast<size_t>(dtype));
}

Safetensors parse_safetensors(std::string_view file) {
  if (file.size() <= kLengthBytes || file[kLengthBytes] != '{')
    fail("it is not a safetensors file, or its start is damaged\n  {}", kHelp);
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > file.size() - kLengthBytes) fail("it is truncated within its header\n  {}", kHelp);
  const Json header = in_context([] { return "its header is damaged"; },
                                 [&] { return parse_document(file.substr(kLengthBytes, length)); });
  const std::string_view data = file.substr(kLengthBytes + length);
  Safetensors parsed;
  std::vector<Range> ranges;
  for (const auto& item : header.items()) {
    const std::string& name = item.key();
    const Json& entry = item.value();
    const auto read = [&] {
      if (name == kMetadata) {
        for (const auto& note : entry.items())
          parsed.metadata[note.key()] = as_string(note.value(), "a note");
        return;
      }
      ranges.push_back(range_of(name, entry));
      parsed.tensors[name] = {as_string(member(entry, "dtype"), "a dtype"), member(entry, "shape")};
    };
    in_context([&] { return fmt::format("'{}' in its header", name); }, read);
  }
  check_coverage(ranges, std::ssize(data));
  for (const auto& [start, end, name] : ranges)
    parsed.tensors.at(name).bytes = data.substr(start, end - start);
  return parsed;
}

std::string to_bytes(const Safetensors& file) {
  // The format allows no gaps. So tensors stay aligned only if those whose lengths are multiples of
  // 8 come first, then those of 4, and so on.
  std::vector<std::pair<std::string, const StoredTensor*>> order;
  for (const auto& [name, tensor] : file.tensors) order.emplace_back(name, &tensor);
  std::ranges::stable_sort(order, std::greater(), [](const auto& entry) {
    return std::countr_zero(entry.second->bytes.size() | kLengthBytes);
  });
  Json header = {{kMetadata, file.metadata}};
  size_t end = 0;
  for (const auto& [name, tensor] : order) {
    header[name] = {{"dtype", tensor->dtype},
                    {"shape", tensor->shape},
                    {"data_offsets", {end, end + tensor->bytes.size()}}};
    end += tensor->bytes.size();
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  std::string bytes(reinterpret_cast<const char*>(&length), kLengthBytes);
  bytes.reserve(kLengthBytes + length + end);
  bytes += text;
  for (const auto& [name, tensor] : order) bytes += tensor->bytes;
  return bytes;
}

}  // namespace graphopt
