#include "import/weights.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "graphopt/read.h"
#include "import/json_text.h"
#include "support/format.h"
#include "support/hash.h"

namespace graphopt {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr const char* kNotes = "__metadata__";

const char* safetensors_name(const Input& input) {
  // In the order of DType.
  constexpr std::array kNames = {"BOOL", "U8",   "I8",  "I16", "I32",     "I64",
                                 "F16",  "BF16", "F32", "F64", "U16",     "U32",
                                 "U64",  "",     "C64", "",    "F8_E4M3", "F8_E5M2"};
  const DType dtype = input.value->type().dtype;
  const char* name = kNames.at(static_cast<size_t>(dtype));
  if (*name == '\0')
    fail<UnsupportedError>("'{}' is {}, which safetensors cannot hold", input.label, dtype);
  return name;
}

TensorType row_major_twin(const TensorType& type) {
  return contiguous_type(type.dtype, type.sizes);
}

Json sizes_of(const Input& input) { return write_type(input.value->type())["sizes"]; }

struct Safetensors {
  Json header;
  std::string_view data;

  explicit Safetensors(std::string_view file) {
    uint64_t length = 0;
    if (file.size() >= kLengthBytes) std::memcpy(&length, file.data(), kLengthBytes);
    if (length == 0 || length > file.size() - kLengthBytes) fail("it is not a safetensors file");
    header = parse_document(file.substr(kLengthBytes, length));
    data = file.substr(kLengthBytes + length);
  }

  [[nodiscard]] std::string_view bytes_of(const Input& input) const {
    const Json& entry = member(header, input.label.c_str());
    if (member(entry, "dtype") != safetensors_name(input) ||
        member(entry, "shape") != sizes_of(input)) {
      fail("'{}' is {} {}, but the graph takes {}", input.label,
           as_string(entry["dtype"], "a dtype"), entry["shape"].dump(), input.value->type());
    }
    const Json& range = as_array(member(entry, "data_offsets"), "\"data_offsets\"");
    const int64_t start = range.empty() ? -1 : as_integer(range[0], "an offset");
    const int64_t size = input.value->type().bytes().example();
    if (start < 0 || start > std::ssize(data) - size) fail("it ends before '{}'", input.label);
    return data.substr(start, size);
  }
};

}  // namespace

bool has_weights(const Graph& graph) {
  return std::ranges::any_of(graph.inputs(), [](const Input& x) { return x.weight != nullptr; });
}

std::string identify_weights(const Graph& graph) {
  const std::hash<std::string> hash;
  size_t digest = 0;
  for (const Input& input : graph.inputs()) {
    if (!input.weight) continue;
    digest = hash_combine(digest, hash(input.label + to_string(input.value->type())));
    digest = hash_combine(digest, hash(*input.weight));
  }
  return fmt::format("{:016x}", digest);
}

std::optional<std::string> weights_id_of(std::string_view file) {
  try {
    return as_string(member(member(Safetensors(file).header, kNotes), "graphopt"), "an id");
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string to_safetensors(const Graph& graph) {
  std::vector<const Input*> stored;
  for (const Input& input : graph.inputs()) {
    if (input.weight) stored.push_back(&input);
  }
  // The format allows no gaps, so this is what keeps each tensor aligned.
  std::ranges::stable_sort(stored, std::greater(),
                           [](const Input* x) { return byte_size(x->value->type().dtype); });
  Json header = {{kNotes, {{"format", "pt"}, {"graphopt", identify_weights(graph)}}}};
  size_t end = 0;
  for (const Input* input : stored) {
    header[input->label] = {{"dtype", safetensors_name(*input)},
                            {"shape", sizes_of(*input)},
                            {"data_offsets", {end, end + input->weight->size()}}};
    end += input->weight->size();
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  std::string file(reinterpret_cast<const char*>(&length), kLengthBytes);
  file.reserve(kLengthBytes + length + end);
  file += text;
  for (const Input* input : stored) {
    const TensorType& type = input->value->type();
    file += relaid(*input->weight, type, row_major_twin(type));
  }
  return file;
}

void read_safetensors(Graph& graph, std::string_view file) {
  const Safetensors tensors(file);
  for (int index = 0; index < std::ssize(graph.inputs()); ++index) {
    const Input& input = graph.inputs()[index];
    if (input.role == Input::Role::Argument) continue;
    const TensorType& type = input.value->type();
    graph.set_weight(index, std::make_shared<const std::string>(
                                relaid(tensors.bytes_of(input), row_major_twin(type), type)));
  }
}

TensorType dense_type_like(TensorType type) {
  if (!is_dense(type)) type.strides = row_major_twin(type).strides;
  type.offset = 0;
  return type;
}

std::string relaid(std::string_view storage, const TensorType& from, const TensorType& to) {
  const int64_t width = byte_size(from.dtype);
  const int64_t count = from.numel().example();
  if (count == 0) return {};
  Sym last = from.offset;
  for (int dim = 0; dim < from.rank(); ++dim)
    last = last + (from.sizes[dim] - 1) * from.strides[dim];
  if (((last + 1) * width).example() > std::ssize(storage))
    fail("{} reaches outside its {} bytes", from, storage.size());
  if (!is_dense(to) || to.offset != 0) fail("a weight must be dense, not {}", to);
  storage.remove_prefix(from.offset.example() * width);
  if (same_strides(from.sizes, from.strides, to.strides))
    return std::string(storage.substr(0, count * width));

  std::string result(count * width, '\0');
  const auto copy = [&](const auto& self, int dim, int64_t source, int64_t target) -> void {
    if (dim == from.rank()) {
      std::memcpy(&result[target * width], &storage[source * width], width);
      return;
    }
    const int64_t from_step = from.strides[dim].example();
    const int64_t to_step = to.strides[dim].example();
    for (int64_t i = 0, size = from.sizes[dim].example(); i < size; ++i)
      self(self, dim + 1, source + i * from_step, target + i * to_step);
  };
  copy(copy, 0, 0, 0);
  return result;
}

}  // namespace graphopt
