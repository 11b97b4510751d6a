#include "call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "frozen.h"
#include "profiling.h"
#include "torch_versions.h"

namespace graphopt::python {
namespace {

namespace autograd = torch::autograd;
using DLTensors = c10::SmallVector<DLTensor, 32>;

constexpr uint32_t written = GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD;

DLTensor describe(const Library& library, const at::Tensor& tensor, const graphopt_port& port) {
  const bool belongs_on_gpu = library.is_for_gpu() && !(port.flags & GRAPHOPT_INTEGER);
  const bool is_on_gpu = belongs_on_gpu && tensor.device().type() == gpu().type;
  TORCH_CHECK(is_plain(tensor) && (is_on_gpu || tensor.is_cpu()), "'", port.name,
              "' must be a plain, strided tensor on ", belongs_on_gpu ? "a GPU" : "the CPU",
              ", but its dispatch keys are ", tensor.key_set());
  const c10::Storage& storage = tensor.storage();
  // Asking for mutable data would copy a copy-on-write tensor.
  void* data = port.flags & written ? storage.mutable_data() : const_cast<void*>(storage.data());
  TORCH_CHECK(data || tensor.numel() == 0, "the storage of '", port.name, "' has been freed");
  return {.data = data,
          .device = is_on_gpu ? DLDevice{kDLCUDA, std::max<int32_t>(tensor.device().index(), 0)}
                              : DLDevice{kDLCPU, 0},
          .ndim = static_cast<int32_t>(tensor.dim()),
          .dtype = bridge::to_dlpack(tensor.scalar_type()),
          .shape = const_cast<int64_t*>(tensor.sizes().data()),
          .strides = const_cast<int64_t*>(tensor.strides().data()),
          .byte_offset = static_cast<uint64_t>(tensor.storage_offset() * tensor.element_size())};
}

c10::Device device_for(const Library& library, const Tensors& inputs) {
  if (!library.is_for_gpu()) return c10::kCPU;
  for (const at::Tensor& input : inputs) {
    if (input.device().type() == gpu().type) return input.device();
  }
  return gpu().current_device();
}

at::Tensor scalar_on(c10::Device device, const at::Tensor& scalar) {
  return tensor_over(new_storage(scalar.element_size(), device), scalar.scalar_type(), {}, {}, 0)
      .fill_(scalar.item());
}

// As in eager, a 0-dim tensor on the CPU goes with tensors on a GPU. The library reads its integer
// inputs on the CPU, and all others on the GPU.
Tensors with_scalars_in_place(const Library& library, Tensors inputs, c10::Device device) {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const graphopt_port& port = library.inputs()[i];
    if (port.rank != 0 || (port.flags & written) || !inputs[i].defined()) continue;
    const c10::Device place = port.flags & GRAPHOPT_INTEGER ? c10::kCPU : device;
    if (inputs[i].device() == place || !is_plain(inputs[i])) continue;
    // A copy from the host would wait for the stream. As in eager, a kernel gets the value instead.
    inputs[i] = inputs[i].is_cpu() ? scalar_on(place, inputs[i]) : inputs[i].to(place);
  }
  return inputs;
}

// Autograd cannot see through the library to rebase a view's history. So a differentiable view is
// one that refuses in-place changes, like those of a custom Function, and any other is a detach().
at::Tensor view_of(const at::Tensor& base, at::Tensor view, bool is_differentiable) {
  if (base.is_inference() || view.is_inference()) return view;
  if (!is_differentiable) return autograd::make_variable_non_differentiable_view(base, view);
  return autograd::as_view(base, view, true, true, nullptr, nullptr,
                           autograd::CreationMeta::IN_CUSTOM_FUNCTION);
}

// Reuses the storage of `filled`, if given: the outputs that forward has already written.
Tensors make_outputs(const Library& library, const Plan& plan, const Tensors& inputs,
                     c10::Device device, const Tensors& filled = {}) {
  Tensors outputs;
  outputs.reserve(library.outputs().size());
  for (int32_t i = 0; i < library.abi().output_count; ++i) {
    const graphopt_layout& layout = plan->outputs[i];
    if (layout.storage == GRAPHOPT_OWN_STORAGE) {
      outputs.push_back(filled.empty() ? allocate(layout, device)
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

// An undefined tensor is one that the pass does not read.
DLTensors describe_all(const Library& library, const Tensors& tensors, Ports ports) {
  DLTensors described;
  described.reserve(ports.size());
  for (size_t i = 0; i < ports.size(); ++i)
    described.push_back(tensors[i].defined() ? describe(library, tensors[i], ports[i])
                                             : DLTensor{});
  return described;
}

uint64_t draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

// Gives `call` its arena, its seed if it needs one, and on a GPU its stream. Returns a tensor to
// keep until the call has been made.
[[nodiscard]] at::Tensor complete(graphopt_call& call, const Library& library, Arena& arena,
                                  bool is_random) {
  call.arena = arena.memory.mutable_data_ptr();
  if (!library.is_for_gpu()) {
    if (is_random) call.seed = draw_seed();
    return {};
  }
  const c10::Device device = arena.memory.device();
  call.record = arena.record.data();
  call.stream = gpu().stream(device);
  if (!is_random) return {};
  // Drawn on the GPU, it follows torch.manual_seed and changes in each replay of a CUDA graph.
  at::Tensor seed = flat_over(new_storage(sizeof(uint64_t), device), at::kLong).random_();
  call.device_seed = static_cast<const uint64_t*>(seed.const_data_ptr());
  return seed;
}

bool has_layout(const at::Tensor& tensor, const DLTensor& type) {
  if (!is_plain(tensor) || tensor.scalar_type() != bridge::to_torch(type.dtype)) return false;
  return tensor.sizes() == sizes_of(type) && tensor.strides() == strides_of(type);
}

at::Tensor coerce_tangent(const at::Tensor& tangent, const graphopt_layout& layout,
                          c10::Device device) {
  if (tangent.defined() && tangent.device() == device && has_layout(tangent, layout.tensor))
    return tangent;
  const at::Tensor dense = allocate(layout, device);
  if (!tangent.defined()) return dense.zero_();
  return dense.copy_(tangent.is_sparse() ? tangent.to_dense() : tangent);
}

// Whether the tensor fills a storage that PyTorch allocated, and that nothing else refers to.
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

bool is_last_run() {
  return !autograd::get_current_graph_task_keep_graph() &&
         autograd::get_current_graph_task_id() >= 0;
}

// Runs a pass that writes the inputs with `flag`. One that fails may have written some of them.
template <class Pass>
void writing(const Tensors& inputs, Ports ports, uint32_t flag, const Pass& pass) {
  for (size_t i = 0; i < ports.size(); ++i) {
    TORCH_CHECK(
        !(ports[i].flags & flag) || !inputs[i].is_inference() || c10::InferenceMode::is_enabled(),
        "'", ports[i].name, "' is an inference tensor, and is written outside InferenceMode");
  }
  try {
    pass();
  } catch (const Refusal&) {
    throw;
  } catch (...) {
    bump_versions(inputs, ports, flag);
    throw;
  }
  bump_versions(inputs, ports, flag);
}

// Its inputs are the library's tangents, and its outputs the library's gradients.
class Backward final : public autograd::Node {
 public:
  Backward(std::shared_ptr<const Library> library, autograd::edge_list edges)
      : Node(std::move(edges)), library_(std::move(library)) {}

  [[nodiscard]] std::string name() const override { return "GraphoptBackward"; }

  void save(const Tensors& inputs, const ForwardResult& result) {
    const Tensors ports = saved_ports(*library_, inputs, result);
    values_.emplace(*library_, result.plan, result.arena, ports);
    ports_.reserve(ports.size());
    for (const at::Tensor& port : ports)
      ports_.emplace_back(port, /*is_output=*/port.grad_fn().get() == this);
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    drop_ports();
    if (values_) values_->release();
  }

 private:
  void drop_ports() {
    for (autograd::SavedVariable& variable : ports_) variable.reset_data();
  }

  Tensors apply(Tensors&& tangents) override {
    const bool creates_graph = at::GradMode::is_enabled();
    Tensors gradients;
    {
      const std::scoped_lock lock(mutex_);
      Tensors ports;
      ports.reserve(ports_.size());
      for (const auto& variable : ports_) ports.push_back(variable.unpack(getptr()));
      if (is_last_run()) drop_ports();
      gradients =
          run_backward(*library_, values_.value(), std::move(ports), tangents, is_last_run());
    }
    if (creates_graph) refuse_second_derivative(tangents, gradients);
    return gradients;
  }

  // create_graph=True alone is harmless, so the error is raised by a node behind the gradients.
  void refuse_second_derivative(const Tensors& tangents, const Tensors& gradients) const {
    autograd::edge_list edges = autograd::collect_next_edges(tangents);
    edges.insert(edges.end(), next_edges().begin(), next_edges().end());
    const NodePointer error =
        make_node<autograd::Error>("graphopt does not support double backward", std::move(edges));
    autograd::set_history(gradients, error);
  }

  std::shared_ptr<const Library> library_;
  std::vector<autograd::SavedVariable> ports_;
  std::optional<SavedValues> values_;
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
  const auto backward = make_node<Backward>(library, std::move(edges));
  const NodePointer node = backward;
  for (const graphopt_port& tangent : library->tangents()) {
    autograd::set_history(result.outputs[tangent.of], node);
  }
  backward->save(inputs, result);
  announce_node(node);
}

}  // namespace

ForwardResult run_forward(const Library& library, const Tensors& inputs) {
  const ProfiledPass profiled(library.abi(), "graphopt::forward");
  library.check_determinism();
  at::internal::lazy_init_num_threads();  // so that every thread obeys torch.set_num_threads
  const c10::Device device = device_for(library, inputs);
  const Tensors moved =
      library.is_for_gpu() ? with_scalars_in_place(library, inputs, device) : Tensors();
  const Tensors& operands = library.is_for_gpu() ? moved : inputs;
  DLTensors described_inputs = describe_all(library, operands, library.inputs());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].defined() && library.stored_data(i) != nullptr)
      described_inputs[i] = library.stored(i);
  }
  Plan plan = library.prepare(described_inputs.data());
  library.lender().before_forward();
  ForwardResult result{.outputs = make_outputs(library, plan, inputs, device),
                       .arena = {allocate_bytes(library.arena_bytes(plan), device),
                                 header_memory(plan->record_bytes)},
                       .plan = {nullptr, nullptr}};
  // A saved-tensor hook gets a saved output's whole storage. With sizes that come from the data,
  // forward may fill only a part of it, and the hook must not see uninitialized memory.
  for (size_t i = 0; library.abi().has_late_sizes && i < result.outputs.size(); ++i) {
    if ((library.outputs()[i].flags & GRAPHOPT_SAVED) && has_saved_tensor_hooks())
      flat_over(result.outputs[i].storage(), at::kByte).zero_();
  }
  DLTensors described_outputs = describe_all(library, result.outputs, library.outputs());
  graphopt_call call{.inputs = described_inputs.data(), .outputs = described_outputs.data()};
  const at::Tensor seed = complete(call, library, result.arena, library.abi().forward_is_random);
  c10::Storage frozen;
  std::shared_ptr<graphopt_packs> packs;
  if (plan->frozen_bytes > 0 && library.has_packs()) {
    packs = library.packed_weights().current(library, operands);
  } else if (plan->frozen_bytes > 0) {
    frozen = library.frozen_weights().current(library, plan, operands, call, device);
    call.frozen = frozen.mutable_data();
  }
  Tensors fresh(library.calls_torch() ? result.outputs.size() : 0);
  for (size_t i = 0; i < fresh.size(); ++i) {
    if (plan->outputs[i].storage == GRAPHOPT_OWN_STORAGE) fresh[i] = result.outputs[i];
  }
  library.forward(plan, call, packs.get(), operands,
                  {&result.held, &fresh, described_outputs.data()});
  if (library.is_for_gpu()) library.note_queued(result.arena);
  if (library.abi().has_late_sizes) {
    plan = library.resume(result.arena.header());
    result.outputs = make_outputs(library, plan, inputs, device, result.outputs);
  }
  result.plan = std::move(plan);
  return result;
}

Tensors saved_ports(const Library& library, const Tensors& inputs, const ForwardResult& result) {
  Tensors ports;
  ports.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (library.inputs()[i].flags & GRAPHOPT_SAVED) ports.push_back(inputs[i]);
  }
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    if (!(library.outputs()[i].flags & GRAPHOPT_SAVED)) continue;
    // Backward may read more of the storage than an output that is a view shows.
    const at::Tensor& output = result.outputs[i];
    const bool is_whole =
        output.is_non_overlapping_and_dense() && output.nbytes() == output.storage().nbytes();
    ports.push_back(is_whole ? output
                             : view_of(output, flat_over(output.storage(), output.scalar_type()),
                                       /*is_differentiable=*/false));
  }
  for (size_t i = 0; DLTensor type : library.held_values(result.plan)) {
    type.byte_offset = 0;
    c10::Storage storage = result.held[i++];
    // An op has kept it, and whoever gets it from there may write to it before backward.
    if (storage.use_count() > 2) storage = flat_over(storage, at::kByte).clone().storage();
    ports.push_back(tensor_over(std::move(storage), type));
  }
  return ports;
}

Tensors run_backward(const Library& library, SavedValues& saved, Tensors ports,
                     const Tensors& tangents, bool consumes_ports) {
  const ProfiledPass profiled(library.abi(), "graphopt::backward");
  at::internal::lazy_init_num_threads();
  const at::NoGradGuard no_grad;
  auto [arena, may_lend] = saved.take(library, is_last_run());
  const c10::Storage& storage = arena.memory.storage();
  const c10::Device device = storage.device();
  const std::shared_ptr<Loan> loan =
      may_lend && is_pooled(storage) ? library.lender().lend(storage) : nullptr;
  const Plan plan = library.resume(arena.header());

  size_t next = 0;
  const auto take_port = [&] {
    const at::Tensor unpacked = std::move(ports.at(next));
    return saved.as_it_was(next++, unpacked);
  };
  Tensors inputs(library.inputs().size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (library.inputs()[i].flags & GRAPHOPT_SAVED) inputs[i] = take_port();
  }
  if (library.is_for_gpu()) inputs = with_scalars_in_place(library, std::move(inputs), device);
  const DLTensors described_inputs = describe_all(library, inputs, library.inputs());
  Tensors outputs(library.outputs().size());
  DLTensors described_outputs(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!(library.outputs()[i].flags & GRAPHOPT_SAVED)) continue;
    outputs[i] = take_port();
    TORCH_CHECK(outputs[i].storage().nbytes() >= plan->outputs[i].storage_bytes,
                "the storage of output ", i, ", which backward needs, has been freed");
    described_outputs[i] = plan->outputs[i].tensor;
    described_outputs[i].data = const_cast<void*>(outputs[i].const_data_ptr());
  }

  std::vector<c10::Storage> held;
  while (held.size() < library.held_values(plan).size()) held.push_back(take_port().storage());

  Tensors dense_tangents;
  for (int32_t i = 0; i < library.abi().tangent_count; ++i) {
    const bool stays_absent = !tangents.at(i).defined() && library.takes_absent_tangents();
    dense_tangents.push_back(stays_absent ? at::Tensor()
                                          : coerce_tangent(tangents[i], plan->tangents[i], device));
  }
  Tensors gradients;
  gradients.reserve(library.gradients().size());
  Tensors fresh(library.calls_torch() ? library.gradients().size() : 0);
  for (const graphopt_port& port : library.gradients()) {
    const graphopt_layout& layout = plan->gradients[gradients.size()];
    const int64_t offset = plan->gradient_offsets[gradients.size()];
    // On a GPU, work on another stream may still be reading an input that nothing refers to.
    if (consumes_ports && !library.is_for_gpu() && (port.flags & GRAPHOPT_MAY_REPLACE_INPUT) &&
        is_spare(inputs[port.of], layout.storage_bytes)) {
      // `described_inputs` needs the input alive, but custom ops get views only of `inputs`.
      outputs.push_back(std::move(inputs[port.of]));
      gradients.push_back(tensor_over(outputs.back().storage(), layout.tensor));
    } else if (loan && offset >= 0) {
      gradients.push_back(tensor_over(borrow(loan, offset, layout.storage_bytes), layout.tensor));
    } else {
      gradients.push_back(allocate(layout, device));
      if (!fresh.empty()) fresh[gradients.size() - 1] = gradients.back();
    }
  }
  const DLTensors described_tangents = describe_all(library, dense_tangents, library.tangents());
  DLTensors described_gradients = describe_all(library, gradients, library.gradients());
  graphopt_call call{.inputs = described_inputs.data(),
                     .outputs = described_outputs.data(),
                     .tangents = described_tangents.data(),
                     .gradients = described_gradients.data()};
  const at::Tensor seed = complete(call, library, arena, library.abi().backward_is_random);
  Tensors lent = library.calls_torch() ? inputs : Tensors();
  if (library.calls_torch()) lent.insert(lent.end(), dense_tangents.begin(), dense_tangents.end());
  writing(inputs, library.inputs(), GRAPHOPT_MUTATED_IN_BACKWARD,
          [&] { library.backward(plan, call, lent, {&held, &fresh, described_gradients.data()}); });
  return gradients;
}

Tensors call(const std::shared_ptr<const Library>& library, const Tensors& inputs) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      std::ranges::none_of(inputs, [](const auto& x) { return autograd::isFwGradDefined(x); }),
      "graphopt does not support forward-mode differentiation");
  ForwardResult result{.plan = {nullptr, nullptr}};
  writing(inputs, library->inputs(), GRAPHOPT_MUTATED,
          [&] { result = run_forward(*library, inputs); });
  if (needs_history(*library, inputs)) record_history(library, inputs, result);
  return std::move(result.outputs);
}

}  // namespace graphopt::python
