#include "run_inputs.h"

#include <cmath>
#include <cstring>

#include "format/json_args.h"
#include "format/safetensors.h"
#include "frontend/shape_hints.h"
#include "ir/dlpack_types.h"
#include "ops/host_tensor.h"
#include "support/file_kinds.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt::cli {
namespace {

DType dtype_named(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(DType::F8E5M2); ++i) {
    if (!name.empty() && name == safetensors_name(static_cast<DType>(i)))
      return static_cast<DType>(i);
  }
  fail("no graph can have its dtype, {}", name);
}

size_t bytes_in(const run::Tensor& tensor) { return tensor.count() * tensor.dtype().bits / 8; }

// The sizes in a port's type, such as "batch" and "64" in "f32[batch, 64]".
std::vector<std::string> size_texts(const graphopt_port& port) {
  std::vector<std::string> texts(1);
  const std::string_view type = port.type;
  int depth = 0;
  for (const char letter : type.substr(0, type.find(']')).substr(type.find('[') + 1)) {
    depth += static_cast<int>(letter == '(') - static_cast<int>(letter == ')');
    if (letter == ',' && depth == 0) {
      texts.emplace_back();
    } else {
      texts.back() += letter == ' ' ? "" : std::string(1, letter);
    }
  }
  texts.resize(port.rank);
  return texts;
}

}  // namespace

run::Tensors read_tensors(const std::filesystem::path& file) {
  check_kind(file, kind_of_file(file), {FileKind::Safetensors},
             {"a safetensors file", "write the tensors with safetensors.torch.save_file"});
  const std::string bytes = read_user_file(file, SIZE_MAX);
  run::Tensors tensors;
  const auto read = [&](const std::string& name, const StoredTensor& stored) {
    Shape sizes;
    run::Sizes numbers;
    for (const Json& size : as_array(stored.shape, "a shape"))
      sizes.emplace_back(numbers.emplace_back(as_integer(size, "a size")));
    const TensorType type = contiguous_type(dtype_named(stored.dtype), sizes);
    if (type.bytes().example() != std::ssize(stored.bytes))
      fail("it has {} bytes, which do not make {}", stored.bytes.size(), type);
    const run::Tensor tensor(to_dlpack(type.dtype), numbers);
    std::ranges::copy(stored.bytes, static_cast<char*>(tensor.data()));
    tensors.emplace(name, tensor);
  };
  in_context([&] { return file.string(); },
             [&] {
               for (const auto& entry : parse_safetensors(bytes).tensors)
                 in_context([&] { return entry.first; }, [&] { read(entry.first, entry.second); });
             });
  return tensors;
}

std::string to_safetensors(const run::Tensors& tensors) {
  Safetensors file{.metadata = {{"format", "pt"}}};
  for (const auto& [name, tensor] : tensors) {
    const char* dtype = safetensors_name(from_dlpack(tensor.dtype()).value());
    if (*dtype == '\0')
      fail<UnsupportedError>("'{}' is {}, which safetensors cannot hold", name, type_of(tensor));
    file.tensors[name] = {
        dtype, tensor.sizes(), {static_cast<const char*>(tensor.data()), bytes_in(tensor)}};
  }
  return to_bytes(file);
}

std::string type_of(const run::Tensor& tensor) {
  return fmt::format("{}[{}]", from_dlpack(tensor.dtype()).value(),
                     fmt::join(tensor.sizes(), ", "));
}

std::vector<double> elements_of(const run::Tensor& tensor) {
  const HostTensor host(tensor.described());
  std::copy_n(static_cast<const std::byte*>(tensor.data()), bytes_in(tensor), host.storage());
  return host.elements();
}

SeededInputs::SeededInputs(const graphopt_library& entry, const run::Tensors& given,
                           const std::vector<ShapeHint>& hints, uint64_t seed)
    : random_(seed) {
  const std::span ports(entry.inputs, entry.input_count);
  std::vector<std::string> labels;
  std::vector<size_t> arguments;
  for (const graphopt_port& port : ports) {
    if ((port.flags & (GRAPHOPT_PARAMETER | GRAPHOPT_BUFFER)) == 0)
      arguments.push_back(labels.size());
    labels.emplace_back(port.name);
    if (const auto found = given.find(port.name); found != given.end())
      learn(port, found->second.sizes());
  }
  for (size_t i = 0; const ShapeHint* hint : assign_hints(hints, labels, arguments)) {
    const graphopt_port& port = ports[i++];
    if (hint == nullptr) continue;
    for (const ShapeHint::Size& size : hint->sizes) {
      if (!size.value) fail("--shape {}: give each size as a number", to_string(*hint));
      hinted_[port.name].push_back(*size.value);
    }
    learn(port, hinted_[port.name]);
  }
}

void SeededInputs::learn(const graphopt_port& port, const run::Sizes& sizes) {
  if (std::ssize(sizes) != port.rank) return;
  for (size_t dim = 0; const std::string& text : size_texts(port)) {
    const int64_t size = sizes[dim++];
    if (text.find_first_not_of("0123456789") != std::string::npos) named_sizes_[text] = size;
  }
}

run::Tensor SeededInputs::make(const graphopt_port& port) {
  run::Sizes sizes(port.example_shape, port.example_shape + port.rank);
  for (size_t dim = 0; const std::string& text : size_texts(port)) {
    if (named_sizes_.contains(text)) sizes[dim] = named_sizes_.at(text);
    ++dim;
  }
  if (hinted_.contains(port.name)) sizes = hinted_.at(port.name);
  if ((port.flags & GRAPHOPT_INTEGER) != 0) {
    if (sizes.size() != 1)
      fail("'{0}' is an integer\n  help: give its value, as in --shape {0}=8", port.name);
    return {sizes, {}};
  }
  run::Tensor dense(port.dtype, sizes);
  std::vector<double> elements(dense.count());
  std::normal_distribution<double> normal;
  // 0 and 1 are valid as indices and in masks. Parameters are scaled so that activations stay near
  // 1, and buffers are positive, as a variance must be.
  const double fan_in =
      sizes.size() > 1 ? static_cast<double>(dense.count()) / static_cast<double>(sizes[0]) : 1;
  for (double& element : elements) {
    element = normal(random_);
    if (!is_float(from_dlpack(port.dtype).value())) {
      element = element > 0 ? 1 : 0;
    } else if ((port.flags & GRAPHOPT_PARAMETER) != 0) {
      element /= std::sqrt(fan_in);
    } else if ((port.flags & GRAPHOPT_BUFFER) != 0) {
      element = std::abs(element);
    }
  }
  HostTensor host(dense.described());
  host.assign(elements);
  dense.assign(run::Tensor(host.dlpack()));
  // The example's layout is the one that needs no copy, and that every library takes.
  if (!std::equal(sizes.begin(), sizes.end(), port.example_shape, port.example_shape + port.rank))
    return dense;
  DLTensor example = dense.described();
  example.strides = const_cast<int64_t*>(port.example_strides);
  const auto owner = std::make_shared<HostTensor>(example);
  run::Tensor laid_out(owner->dlpack(), owner);
  laid_out.assign(dense);
  return laid_out;
}

}  // namespace graphopt::cli
