#include "runtime/tensor_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <random>
#include <system_error>

#include "runtime/strided.h"

namespace graphopt::runtime {
namespace {

namespace fs = std::filesystem;

struct NamedType {
  std::string_view name;
  uint8_t code, bits;
};

constexpr auto kTypes = std::to_array<NamedType>({{"BOOL", kDLBool, 8},
                                                  {"U8", kDLUInt, 8},
                                                  {"U16", kDLUInt, 16},
                                                  {"U32", kDLUInt, 32},
                                                  {"U64", kDLUInt, 64},
                                                  {"I8", kDLInt, 8},
                                                  {"I16", kDLInt, 16},
                                                  {"I32", kDLInt, 32},
                                                  {"I64", kDLInt, 64},
                                                  {"F16", kDLFloat, 16},
                                                  {"BF16", kDLBfloat, 16},
                                                  {"F32", kDLFloat, 32},
                                                  {"F64", kDLFloat, 64},
                                                  {"C64", kDLComplex, 64},
                                                  {"F8_E4M3", kDLFloat8_e4m3fn, 8},
                                                  {"F8_E5M2", kDLFloat8_e5m2, 8}});

constexpr size_t kLengthBytes = sizeof(uint64_t);

uint64_t dense_bytes(std::span<const int64_t> sizes, uint8_t bits) {
  uint64_t bytes = bits / 8;
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes))
      throw std::invalid_argument("its header is damaged");
  }
  return bytes;
}

std::map<std::string, FileTensor> read_header(const MappedFile& file) {
  const auto* text = reinterpret_cast<const char*>(file.pages.get());
  if (file.bytes <= kLengthBytes || text[kLengthBytes] != '{')
    throw std::invalid_argument("it is not a safetensors file");
  uint64_t length = 0;
  std::memcpy(&length, text, kLengthBytes);
  if (length > file.bytes - kLengthBytes) throw std::invalid_argument("it is truncated");
  const uint64_t start = kLengthBytes + length;
  auto header = nlohmann::json::parse(text + kLengthBytes, text + start);
  header.erase("__metadata__");

  std::map<std::string, FileTensor> tensors;
  std::vector<std::array<uint64_t, 2>> ranges;
  for (const auto& [name, entry] : header.items()) {
    const auto [first, end] = ranges.emplace_back(entry.at("data_offsets"));
    if (first > end || end > file.bytes - start) throw std::invalid_argument("it is truncated");
    FileTensor& tensor = tensors[name];
    tensor = {.sizes = entry.at("shape"), .data = {file.pages, file.pages.get() + start + first}};
    const auto* type =
        std::ranges::find(kTypes, entry.at("dtype").get<std::string>(), &NamedType::name);
    if (type == kTypes.end()) continue;
    tensor.dtype = {type->code, type->bits, 1};
    if (dense_bytes(tensor.sizes, type->bits) != end - first)
      throw std::invalid_argument("it is damaged: '" + name + "' has the wrong number of bytes");
  }
  std::ranges::sort(ranges);
  ranges.push_back({file.bytes - start, 0});
  for (uint64_t covered = 0; const auto [first, end] : ranges) {
    if (first != std::exchange(covered, end))
      throw std::invalid_argument("it is damaged: not each byte belongs to exactly one tensor");
  }
  return tensors;
}

void check_system(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

// A file beside `target`, which takes its place or is removed.
class Replacement {
 public:
  Replacement(const fs::path& target, fs::perms allowed)
      : target_(fs::weakly_canonical(target)),
        path_(target_.parent_path() / (".graphopt-" + std::to_string(std::random_device()()))) {
    struct stat old{};
    const bool exists = stat(target_.c_str(), &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) throw std::invalid_argument("it is not a regular file");
    check_system(!exists || access(target_.c_str(), W_OK) == 0);
    file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                 exists ? 0600 : static_cast<mode_t>(allowed) & 0666);
    check_system(file_ >= 0);
    // Under another group than before, the group's rights would go to other people.
    if (exists) fchmod(file_, old.st_mode & (fchown(file_, -1, old.st_gid) == 0 ? 0777 : 0707));
  }
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement() {
    close(file_);
    unlink(path_.c_str());
  }

  void append(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(file_, bytes.data(), bytes.size());
      check_system(written >= 0 || errno == EINTR);
      bytes.remove_prefix(std::max<ssize_t>(written, 0));
    }
  }

  void commit() const {
    check_system(fsync(file_) == 0 && rename(path_.c_str(), target_.c_str()) == 0);
  }

 private:
  fs::path target_, path_;
  int file_ = -1;
};

}  // namespace

std::map<std::string, FileTensor> map_tensors(const fs::path& path) try {
  return read_header(map_file(path));
} catch (const nlohmann::json::exception& error) {
  throw std::invalid_argument(std::string("its header is damaged: ") + error.what());
}

void write_tensors(const fs::path& path, const std::map<std::string, DLTensor>& tensors,
                   fs::perms allowed) {
  // The format allows no gaps, so all stay aligned only if the widest dtypes come first.
  std::vector<std::pair<std::string, DLTensor>> order(tensors.begin(), tensors.end());
  std::ranges::stable_sort(order, std::greater(),
                           [](const auto& entry) { return entry.second.dtype.bits; });
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  for (uint64_t end = 0; const auto& [name, tensor] : order) {
    const DLDataType dtype = tensor.dtype;
    const auto* type = std::ranges::find_if(kTypes, [&](const NamedType& known) {
      return known.code == dtype.code && known.bits == dtype.bits;
    });
    if (type == kTypes.end())
      throw std::invalid_argument("safetensors cannot hold the dtype of '" + name + "'");
    const uint64_t first = std::exchange(end, end + dense_bytes(sizes_of(tensor), dtype.bits));
    header[name] = {{"dtype", type->name},
                    {"shape", std::vector(tensor.shape, tensor.shape + tensor.ndim)},
                    {"data_offsets", {first, end}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();

  const Replacement file(path, allowed);
  file.append({reinterpret_cast<const char*>(&length), kLengthBytes});
  file.append(text);
  for (const auto& [name, tensor] : order) {
    DLTensor row_major = tensor;
    row_major.strides = nullptr;
    Pages copy;
    if (!have_same_layout(tensor, row_major)) {
      row_major.data = (copy = allocate_pages(span_bytes(row_major))).get();
      copy_elements(tensor, row_major);
    }
    file.append({first_element(row_major), span_bytes(row_major)});
  }
  file.commit();
}

}  // namespace graphopt::runtime
