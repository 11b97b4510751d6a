#include "call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "bridge/dtypes.h"
#include "frozen.h"
#include "pool.h"

namespace graphopt::python {
namespace {

namespace autograd = torch::autograd;
using DLTensors = c10::SmallVector<DLTensor, 32>;

constexpr uint32_t written = GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD;

bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet lazy({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                      c10::DispatchKey::ZeroTensor, c10::DispatchKey::Python});
  return tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         tensor.has_storage() && !tensor.key_set().has_any(lazy);
}

DLTensor describe(const at::Tensor& tensor, const graphopt_port& port) {
  TORCH_CHECK(is_plain(tensor), "'", port.name, "' must be a plain, strided tensor on the CPU, ",
              "but its dispatch keys are ", tensor.key_set());
  const c10::Storage& storage = tensor.storage();
  // Asking for mutable data would copy a copy-on-write tensor.
  void* data = port.flags & written ? storage.mutable_data() : const_cast<void*>(storage.data());
  TORCH_CHECK(data || tensor.numel() == 0, "the storage of '", port.name, "' has been freed");
  return {.data = data,
          .device = {kDLCPU, 0},
          .ndim = static_cast<int32_t>(tensor.dim()),
          .dtype = bridge::to_dlpack(tensor.scalar_type()),
          .shape = const_cast<int64_t*>(tensor.sizes().data()),
          .strides = const_cast<int64_t*>(tensor.strides().data()),
          .byte_offset = static_cast<uint64_t>(tensor.storage_offset() * tensor.element_size())};
}

c10::IntArrayRef sizes_of(const DLTensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.ndim};
}
c10::IntArrayRef strides_of(const DLTensor& tensor) {
  return {tensor.strides, tensor.strides + tensor.ndim};
}

c10::Storage new_storage(size_t bytes) {
  return {{}, static_cast<int64_t>(bytes), &pooled_allocator(), /*resizable=*/true};
}

at::Tensor tensor_over(c10::Storage storage, const DLTensor& type, int64_t base_bytes = 0) {
  const auto dtype = c10::scalarTypeToTypeMeta(bridge::to_torch(type.dtype));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  const auto offset = (base_bytes + type.byte_offset) / dtype.itemsize();
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_of(type), strides_of(type), offset);
  return tensor;
}

at::Tensor allocate(const graphopt_layout& layout) {
  return tensor_over(new_storage(layout.storage_bytes), layout.tensor);
}

at::Tensor allocate_arena(size_t bytes) {
  auto size = static_cast<int64_t>(bytes);
  int64_t stride = 1;
  return tensor_over(new_storage(bytes),
                     {.ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size, .strides = &stride});
}

// Autograd cannot see through the library to rebase a view's history. So a differentiable view is
// one that refuses in-place changes, like those of a custom Function, and any other is a detach().
at::Tensor view_of(const at::Tensor& base, at::Tensor view, bool is_differentiable) {
  if (base.is_inference() || view.is_inference()) return view;
  if (!is_differentiable) return autograd::make_variable_non_differentiable_view(base, view);
  return autograd::as_view(base, view, true, true, nullptr, nullptr,
                           autograd::CreationMeta::IN_CUSTOM_FUNCTION);
}

// With `filled`, over the storage of those.
Tensors make_outputs(const Library& library, const Plan& plan, const Tensors& inputs,
                     const Tensors& filled = {}) {
  Tensors outputs;
  outputs.reserve(library.outputs().size());
  for (int32_t i = 0; i < library.abi().output_count; ++i) {
    const graphopt_layout& layout = plan->outputs[i];
    if (layout.storage == GRAPHOPT_OWN_STORAGE) {
      outputs.push_back(filled.empty() ? allocate(layout)
                                       : tensor_over(filled[i].storage(), layout.tensor));
      continue;
    }
    const bool of_input = layout.storage == GRAPHOPT_INPUT_STORAGE;
    const at::Tensor& base = (of_input ? inputs : outputs)[layout.owner];
    const int64_t base_bytes = of_input ? base.storage_offset() * base.element_size() : 0;
    const bool has_tangent = std::ranges::count(library.tangents(), i, &graphopt_port::of) != 0;
    outputs.push_back(
        view_of(base, tensor_over(base.storage(), layout.tensor, base_bytes), has_tangent));
  }
  return outputs;
}

DLTensors describe_all(const Tensors& tensors, Ports ports) {
  DLTensors described;
  described.reserve(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) described.push_back(describe(tensors[i], ports[i]));
  return described;
}

// Takes the tensors for the SAVED ports from the front of `saved`.
DLTensors describe_saved(c10::ArrayRef<at::Tensor>& saved, Ports ports) {
  DLTensors described(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!(ports[i].flags & GRAPHOPT_SAVED)) continue;
    described[i] = describe(saved.at(0), ports[i]);
    saved = saved.slice(1);
  }
  return described;
}

uint64_t draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

bool has_layout(const at::Tensor& tensor, const DLTensor& type) {
  if (!is_plain(tensor) || tensor.scalar_type() != bridge::to_torch(type.dtype)) return false;
  return tensor.sizes() == sizes_of(type) && tensor.strides() == strides_of(type);
}

at::Tensor coerce_tangent(const at::Tensor& tangent, const graphopt_layout& layout) {
  if (tangent.defined() && has_layout(tangent, layout.tensor)) return tangent;
  const at::Tensor dense = allocate(layout);
  if (!tangent.defined()) return dense.zero_();
  return dense.copy_(tangent.is_sparse() ? tangent.to_dense() : tangent);
}

// Backward overwrites the arena, so it gets a copy if the graph may run again.
at::Tensor consumable(const at::Tensor& arena) {
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(arena.const_data_ptr()) % GRAPHOPT_ARENA_ALIGNMENT == 0;
  if (autograd::get_current_graph_task_keep_graph() || !is_aligned || !arena.is_contiguous()) {
    return allocate_arena(arena.numel()).copy_(arena);
  }
  // If backward fails, autograd keeps the graph, and only this stops a second try.
  autograd::impl::bump_version(arena);
  return arena;
}

// Whether the tensor is all of some ordinary memory that nothing else can reach.
bool is_spare(const at::Tensor& tensor, size_t bytes) {
  const c10::Storage& storage = tensor.storage();
  return autograd::impl::is_tensor_stealable(tensor) && storage.use_count() == 1 &&
         storage.resizable() && storage.data_ptr().get() == storage.data_ptr().get_context() &&
         storage.nbytes() == bytes && tensor.storage_offset() == 0;
}

void bump_versions(const Tensors& tensors, Ports ports, uint32_t flag) {
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i].flags & flag) autograd::impl::bump_version(tensors[i]);
  }
}

// Its inputs are the library's tangents, and its outputs the library's gradients.
class Backward final : public autograd::Node {
 public:
  Backward(std::shared_ptr<const Library> library, autograd::edge_list edges)
      : Node(std::move(edges)), library_(std::move(library)) {}

  [[nodiscard]] std::string name() const override { return "GraphoptBackward"; }

  void save(const Tensors& inputs, const ForwardResult& result) {
    saved_.reserve(1 + inputs.size() + result.outputs.size());
    saved_.emplace_back(result.arena, false);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (library_->inputs()[i].flags & GRAPHOPT_SAVED) saved_.emplace_back(inputs[i], false);
    }
    for (size_t i = 0; i < result.outputs.size(); ++i) {
      if (library_->outputs()[i].flags & GRAPHOPT_SAVED)
        saved_.emplace_back(result.outputs[i], true);
    }
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    drop_saved();
  }

 private:
  void drop_saved() {
    for (autograd::SavedVariable& variable : saved_) variable.reset_data();
  }

  Tensors apply(Tensors&& tangents) override {
    const bool creates_graph = at::GradMode::is_enabled();
    Tensors gradients;
    {
      const std::scoped_lock lock(mutex_);
      const at::NoGradGuard no_grad;
      Tensors saved;
      saved.reserve(saved_.size());
      for (const auto& variable : saved_) saved.push_back(variable.unpack(getptr()));
      const bool is_last_run = !autograd::get_current_graph_task_keep_graph() &&
                               autograd::get_current_graph_task_id() >= 0;
      if (is_last_run) drop_saved();
      gradients = run_backward(*library_, saved, tangents, is_last_run);
    }
    if (creates_graph) refuse_second_derivative(tangents, gradients);
    return gradients;
  }

  // The error waits until the gradients are differentiated, which create_graph alone does not do.
  void refuse_second_derivative(const Tensors& tangents, const Tensors& gradients) const {
    autograd::edge_list edges = autograd::collect_next_edges(tangents);
    edges.insert(edges.end(), next_edges().begin(), next_edges().end());
    const c10::intrusive_ptr<Node> error = c10::make_intrusive<autograd::Error>(
        "graphopt does not support double backward", std::move(edges));
    autograd::set_history(gradients, error);
  }

  std::shared_ptr<const Library> library_;
  std::vector<autograd::SavedVariable> saved_;
};

bool needs_history(const Library& library, const Tensors& inputs) {
  return at::GradMode::is_enabled() &&
         std::ranges::any_of(library.gradients(), [&](const graphopt_port& gradient) {
           return inputs[gradient.of].requires_grad();
         });
}

void record_history(const std::shared_ptr<const Library>& library, const Tensors& inputs,
                    const ForwardResult& result) {
  autograd::edge_list edges;
  edges.reserve(library->gradients().size());
  for (const graphopt_port& gradient : library->gradients()) {
    edges.push_back(autograd::impl::gradient_edge(inputs[gradient.of]));
  }
  const auto backward = c10::make_intrusive<Backward>(library, std::move(edges));
  const c10::intrusive_ptr<autograd::Node> node = backward;
  for (const graphopt_port& tangent : library->tangents()) {
    autograd::set_history(result.outputs[tangent.of], node);
  }
  backward->save(inputs, result);
  autograd::fire_node_creation_hooks(node);
}

}  // namespace

ForwardResult run_forward(const Library& library, const Tensors& inputs) {
  RECORD_FUNCTION("graphopt::forward", c10::ArrayRef<const c10::IValue>());
  at::internal::lazy_init_num_threads();  // so that every thread obeys torch.set_num_threads
  const DLTensors described_inputs = describe_all(inputs, library.inputs());
  const Plan plan = library.prepare(described_inputs.data());
  library.lender().before_forward();
  ForwardResult result{make_outputs(library, plan, inputs), allocate_arena(plan->arena_bytes)};
  const DLTensors described_outputs = describe_all(result.outputs, library.outputs());
  graphopt_call call{.inputs = described_inputs.data(),
                     .outputs = described_outputs.data(),
                     .arena = result.arena.mutable_data_ptr(),
                     .seed = library.abi().forward_is_random ? draw_seed() : 0};
  c10::Storage frozen;
  if (plan->frozen_bytes > 0) {
    frozen = library.frozen_weights().current(library, plan, inputs, call);
    call.frozen = frozen.mutable_data();
  }
  library.forward(plan, call);
  if (library.abi().has_late_sizes)
    result.outputs = make_outputs(library, library.resume(call.arena), inputs, result.outputs);
  return result;
}

Tensors run_backward(const Library& library, const Tensors& saved, const Tensors& tangents,
                     bool consumes_saved) {
  at::internal::lazy_init_num_threads();
  c10::ArrayRef<at::Tensor> remaining = c10::ArrayRef(saved).slice(1);
  const DLTensors inputs = describe_saved(remaining, library.inputs());
  const DLTensors outputs = describe_saved(remaining, library.outputs());
  const bool may_lend =
      consumes_saved && is_spare(saved[0], saved[0].numel()) && is_pooled(saved[0].storage());
  const at::Tensor arena = consumable(saved[0]);
  const std::shared_ptr<Loan> loan = may_lend ? library.lender().lend(arena.storage()) : nullptr;
  const Plan plan = library.resume(arena.const_data_ptr());

  c10::SmallVector<size_t, 32> positions;  // of each input in `saved`, if it is there
  for (size_t position = 1; const graphopt_port& port : library.inputs()) {
    positions.push_back(position);
    if (port.flags & GRAPHOPT_SAVED) ++position;
  }

  Tensors dense_tangents;
  for (int32_t i = 0; i < library.abi().tangent_count; ++i) {
    dense_tangents.push_back(coerce_tangent(tangents.at(i), plan->tangents[i]));
  }
  Tensors gradients;
  gradients.reserve(library.gradients().size());
  for (const graphopt_port& port : library.gradients()) {
    const graphopt_layout& layout = plan->gradients[gradients.size()];
    const int64_t offset = plan->gradient_offsets[gradients.size()];
    if (consumes_saved && (port.flags & GRAPHOPT_MAY_REPLACE_INPUT) &&
        is_spare(saved[positions[port.of]], layout.storage_bytes)) {
      gradients.push_back(tensor_over(saved[positions[port.of]].storage(), layout.tensor));
    } else if (loan && offset >= 0) {
      gradients.push_back(tensor_over(borrow(loan, offset, layout.storage_bytes), layout.tensor));
    } else {
      gradients.push_back(allocate(layout));
    }
  }
  library.backward(plan, {.inputs = inputs.data(),
                          .outputs = outputs.data(),
                          .tangents = describe_all(dense_tangents, library.tangents()).data(),
                          .gradients = describe_all(gradients, library.gradients()).data(),
                          .arena = arena.mutable_data_ptr(),
                          .seed = library.abi().backward_is_random ? draw_seed() : 0});
  for (size_t i = 0; i < positions.size(); ++i) {
    if (library.inputs()[i].flags & GRAPHOPT_MUTATED_IN_BACKWARD)
      autograd::impl::bump_version(saved[positions[i]]);
  }
  return gradients;
}

Tensors call(const std::shared_ptr<const Library>& library, const Tensors& inputs) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      std::ranges::none_of(inputs, [](const auto& x) { return autograd::isFwGradDefined(x); }),
      "graphopt does not support forward-mode differentiation");
  ForwardResult result = run_forward(*library, inputs);
  bump_versions(inputs, library->inputs(), GRAPHOPT_MUTATED);
  if (needs_history(*library, inputs)) record_history(library, inputs, result);
  return std::move(result.outputs);
}

}  // namespace graphopt::python
