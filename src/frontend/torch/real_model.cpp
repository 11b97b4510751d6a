#include "frontend/torch/real_model.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include "frontend/torch/interception.h"
#include "ir/dlpack_types.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

// The compiler prints nothing of the model's.
struct IgnoredWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

template <class Action>
auto in_libtorch(const Action& action) try {
  IgnoredWarnings ignored;
  const c10::WarningUtils::WarningHandlerGuard without_warnings(&ignored);
  const c10::AutoGradMode without_gradients(false);
  return action();
} catch (...) {
  rethrow_torch_error();
}

at::Tensor borrowed(const DLTensor& tensor) {
  const c10::ScalarType dtype = to_torch(from_dlpack(tensor.dtype).value());
  const auto rank = static_cast<size_t>(tensor.ndim);
  return at::for_blob(tensor.data, {tensor.shape, rank})
      .strides(c10::IntArrayRef(tensor.strides, rank))
      .storage_offset(static_cast<int64_t>(tensor.byte_offset / c10::elementSize(dtype)))
      .options(dtype)
      .make_tensor();
}

Elements elements_of(const c10::IValue& leaf) {
  if (leaf.isScalar()) return {{}, {leaf.toScalar().toDouble()}};
  if (!leaf.isTensor() || !leaf.toTensor().defined()) return {};
  const at::Tensor wide = leaf.toTensor().to(c10::kDouble).contiguous();
  const auto* first = wide.const_data_ptr<double>();
  return {wide.sizes().vec(), {first, first + wide.numel()}};
}

void add_leaves(const c10::IValue& value, std::vector<Elements>& leaves) {
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) add_leaves(entry.value(), leaves);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_leaves(item, leaves);
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) add_leaves(item, leaves);
  } else {
    leaves.push_back(elements_of(value));
  }
}

}  // namespace

std::vector<Elements> RealModel::call(std::span<const DLTensor> arguments) {
  return in_libtorch([&] {
    std::vector<at::Tensor> tensors;
    for (const DLTensor& argument : arguments) tensors.push_back(borrowed(argument));
    std::vector<Elements> leaves;
    add_leaves(run(tensors), leaves);
    return leaves;
  });
}

std::optional<Elements> RealModel::stored(const std::string& label) {
  return in_libtorch([&] {
    const c10::IValue tensor = find(label);
    return tensor.isTensor() ? std::optional(elements_of(tensor)) : std::nullopt;
  });
}

}  // namespace graphopt::readers

void graphopt_open_original(const std::filesystem::path& path, const graphopt::Graph& graph,
                            std::unique_ptr<graphopt::OriginalModel>& model) {
  using namespace graphopt::readers;
  model = in_libtorch([&] {
    const Archive archive(path);
    return archive.has("archive_format") ? open_exported_program(archive, graph)
                                         : open_torchscript(archive, graph);
  });
}
