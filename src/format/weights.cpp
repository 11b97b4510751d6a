#include "format/weights.h"

#include <algorithm>
#include <cstring>
#include <list>

#include "format/digests.h"
#include "format/safetensors.h"
#include "graphopt/read.h"
#include "support/format.h"

namespace graphopt {
namespace {

// Keys of a file's metadata.
constexpr const char* kId = "graphopt";
constexpr const char* kChecksum = "graphopt_checksum";

const char* dtype_name(const Input& input) {
  const DType dtype = input.value->type().dtype;
  const char* name = safetensors_name(dtype);
  if (*name == '\0')
    fail<UnsupportedError>("'{}' is {}, which safetensors cannot hold", input.label, dtype);
  return name;
}

TensorType row_major_twin(const TensorType& type) {
  return contiguous_type(type.dtype, type.sizes);
}

Json sizes_of(const Input& input) { return write_type(input.value->type())["sizes"]; }

// The file's value for `input`, laid out as the graph takes it.
std::string value_in(const Safetensors& file, const Input& input) {
  const TensorType& type = input.value->type();
  const auto found = file.tensors.find(input.label);
  if (found == file.tensors.end())
    fail("it lacks '{}', which the graph takes as {}", input.label, type);
  const StoredTensor& tensor = found->second;
  if (tensor.dtype != dtype_name(input) || tensor.shape != sizes_of(input)) {
    fail("'{}' is {} {}, but the graph takes {}", input.label, tensor.dtype, tensor.shape.dump(),
         type);
  }
  if (std::ssize(tensor.bytes) != row_major_twin(type).bytes().example()) {
    fail("'{}' has {} bytes, but {} needs {}", input.label, tensor.bytes.size(), type,
         row_major_twin(type).bytes().example());
  }
  return relaid(tensor.bytes, row_major_twin(type), type);
}

// `value_of` gives the bytes of an input's weight.
template <class AnyDigest, class ValueOf>
std::string identify(const Graph& graph, const ValueOf& value_of) {
  AnyDigest digest;
  for (const Input& input : graph.inputs()) {
    if (!input.weight) continue;
    digest.add(input.label + to_string(input.value->type()));
    digest.add(value_of(input));
  }
  return digest.text();
}

// Covers all that a file holds but the checksum itself. Unlike the id, it needs no graph.
template <class AnyDigest>
std::string checksum_of(const Safetensors& file) {
  AnyDigest digest;
  for (const auto& [key, note] : file.metadata) {
    if (key != kChecksum) digest.add(key + "=" + note);
  }
  for (const auto& [name, tensor] : file.tensors) {
    digest.add(name + tensor.dtype + tensor.shape.dump());
    digest.add(tensor.bytes);
  }
  return digest.text();
}

template <class AnyDigest>
bool matches_its_digest(const Graph& graph, const Safetensors& file) {
  const auto& notes = file.metadata;
  if (notes.contains(kChecksum)) return notes.at(kChecksum) == checksum_of<AnyDigest>(file);
  // Without a checksum, the id is computed again. That takes the graph's labels and types, so it
  // works only if the file has the same tensors as this graph.
  const auto stored =
      std::ranges::count_if(graph.inputs(), [](const Input& x) { return x.weight != nullptr; });
  const auto value_of = [&](const Input& input) { return value_in(file, input); };
  return notes.contains(kId) && std::ssize(file.tensors) == stored &&
         notes.at(kId) == identify<AnyDigest>(graph, value_of);
}

}  // namespace

bool has_weights(const Graph& graph) {
  return std::ranges::any_of(graph.inputs(), [](const Input& x) { return x.weight != nullptr; });
}

std::string identify_weights(const Graph& graph) {
  return identify<Digest>(graph, [](const Input& x) { return std::string_view(*x.weight); });
}

std::optional<std::string> weights_id_of(std::string_view file) {
  const auto metadata = parse_safetensors(file).metadata;
  return metadata.contains(kId) ? std::optional(metadata.at(kId)) : std::nullopt;
}

bool holds_weights_of(const Graph& graph, std::string_view file) try {
  const Safetensors parsed = parse_safetensors(file);
  return std::ranges::all_of(graph.inputs(), [&](const Input& input) {
    return !input.weight || value_in(parsed, input) == *input.weight;
  });
} catch (const InputError&) {
  return false;
}

bool is_unedited(const Graph& graph, std::string_view file) try {
  const Safetensors parsed = parse_safetensors(file);
  return matches_its_digest<Digest>(graph, parsed) ||
         matches_its_digest<MurmurDigest>(graph, parsed);
} catch (const InputError&) {
  return false;
}

std::vector<std::string> checksums_of(std::string_view file) try {
  const Safetensors parsed = parse_safetensors(file);
  return {checksum_of<Digest>(parsed), checksum_of<MurmurDigest>(parsed)};
} catch (const InputError&) {
  return {};
}

std::string to_safetensors(const Graph& graph) {
  Safetensors file{.metadata = {{"format", "pt"}, {kId, identify_weights(graph)}}};
  std::list<std::string> row_major_copies;
  for (const Input& input : graph.inputs()) {
    if (!input.weight) continue;
    const TensorType& type = input.value->type();
    const TensorType twin = row_major_twin(type);
    const std::string& bytes =
        same_strides(type.sizes, type.strides, twin.strides)
            ? *input.weight
            : row_major_copies.emplace_back(relaid(*input.weight, type, twin));
    file.tensors[input.label] = {dtype_name(input), sizes_of(input), bytes};
  }
  file.metadata[kChecksum] = checksum_of<Digest>(file);
  return to_bytes(file);
}

void read_safetensors(Graph& graph, std::string_view file, void (*was_read)(std::string_view)) {
  const Safetensors parsed = parse_safetensors(file);
  for (int index = 0; index < std::ssize(graph.inputs()); ++index) {
    const Input& input = graph.inputs()[index];
    if (input.role == Input::Role::Argument) continue;
    graph.set_weight(index, std::make_shared<const std::string>(value_in(parsed, input)));
    was_read(parsed.tensors.at(input.label).bytes);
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
