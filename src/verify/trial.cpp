#include "verify/trial.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "format/json_args.h"
#include "format/json_text.h"
#include "ir/consumers.h"
#include "libtorch/parts.h"
#include "ops/interpreter.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace {

// Values such as a trained model has: matrices that keep a signal's size, and scales and variances
// near 1. Integers are 0 or 1, since they may be indices, labels or masks.
std::vector<double> made_up(const Value& value, Input::Role role, uint64_t seed) {
  const TensorType& type = value.type();
  std::vector<double> elements(example_elements(value));
  std::mt19937_64 generator(seed);
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<double> near_one(0.5, 1.5);
  const bool is_state = role != Input::Role::Argument;
  const bool is_matrix = is_state && type.rank() > 1 && !elements.empty();
  const double scale = is_matrix ? std::sqrt(static_cast<double>(type.sizes[0].example()) /
                                             static_cast<double>(elements.size()))
                                 : 1;
  for (double& element : elements) {
    if (!is_float(type.dtype)) {
      element = static_cast<double>(generator() & 1);
    } else {
      element = is_state && !is_matrix ? near_one(generator) : scale * normal(generator);
    }
  }
  return elements;
}

// A graph's inputs and tangents, from call to call.
class Inputs {
 public:
  // Without `has_state` only the arguments have their elements.
  Inputs(const Graph& graph, bool has_state) : graph_(&graph) {
    for (const Input& input : graph.inputs()) {
      const bool is_wanted = has_state || input.role == Input::Role::Argument;
      HostTensor& tensor = tensors.emplace_back(is_wanted ? input.value->type() : TensorType());
      if (!is_wanted || input.role == Input::Role::Argument) continue;
      if (input.weight) {
        std::memcpy(tensor.storage(), input.weight->data(), input.weight->size());
      } else {
        tensor.assign(made_up(*input.value, input.role, input.value->index()));
      }
    }
  }

  void renew_arguments() {
    ++call_;
    for (const Input& input : graph_->inputs()) {
      if (input.role != Input::Role::Argument) continue;
      const int index = input.value->index();
      tensors[index].assign(input.integer
                                ? std::vector{static_cast<double>(input.integer->example())}
                                : made_up(*input.value, input.role, seed(index)));
    }
  }

  [[nodiscard]] std::vector<double> tangent(size_t index) const {
    return made_up(*graph_->tangents()[index].value, Input::Role::Argument,
                   seed(tensors.size() + index));
  }

  std::vector<HostTensor> tensors;

 private:
  [[nodiscard]] uint64_t seed(size_t index) const { return call_ << 32U | index; }

  const Graph* graph_;
  uint64_t call_ = 0;
};

Elements elements_of(const HostTensor& tensor) { return {tensor.sizes(), tensor.elements()}; }

std::string output_name(size_t index) { return fmt::format("output {}", index); }
std::string new_value_name(const Input& input) {
  return fmt::format("the new value of '{}'", input.label);
}

// The inputs whose values are compared after a call. Where a file is the reference, the graph may
// have lost a write; that of a parameter, which may be huge, would show in the next call.
std::vector<const Input*> watched_inputs(const Graph& graph, bool is_archive) {
  std::vector<const Input*> watched;
  const std::vector<Exit> mutations = graph.exits(Exit::Kind::Mutation);
  for (const Input& input : graph.inputs()) {
    const DType dtype = input.value->type().dtype;
    if (std::ranges::count(mutations, input.value->index(), &Exit::input) > 0 ||
        (is_archive && input.role != Input::Role::Parameter && is_native(dtype)))
      watched.push_back(&input);
  }
  return watched;
}

void add_gradients(const Graph& graph, const std::vector<HostTensor>& gradients,
                   Observations& observations) {
  for (size_t i = 0; const Exit& exit : graph.exits(Exit::Kind::Gradient)) {
    const std::string name = fmt::format("the gradient of '{}'", graph.inputs()[exit.input].label);
    observations[name] = {elements_of(gradients.at(i++)), true};
  }
}

// The leaves of the result that a caller gets, among which are numbers that the reader has fixed.
void add_leaves(const Json& description, const std::vector<HostTensor>& outputs,
                std::vector<Elements>& leaves) {
  if (description.contains("items")) {
    for (const Json& item : description["items"]) add_leaves(item, outputs, leaves);
  } else if (description.contains("constant")) {
    const Json& literal = description["constant"];
    const bool is_number = literal.is_number() || literal.is_boolean() || literal.contains("float");
    leaves.emplace_back();
    if (is_number) leaves.back().values = {read_arg(literal, {}, {}).to_real().example()};
  } else {
    const Json& index = description.at(description.contains("tensor") ? "tensor" : "number");
    leaves.push_back(elements_of(outputs.at(index.get<size_t>())));
  }
}

Observations as_outputs(std::vector<Elements> results) {
  Observations observations;
  for (size_t i = 0; i < results.size(); ++i)
    observations[output_name(i)] = {std::move(results[i])};
  return observations;
}

std::vector<DLTensor> as_dlpack(std::vector<HostTensor>& tensors) {
  std::vector<DLTensor> list;
  std::ranges::transform(tensors, std::back_inserter(list), &HostTensor::dlpack);
  return list;
}

Observations run_graph(const Graph& graph, Inputs& inputs) {
  inputs.renew_arguments();
  ops::HostTensors tensors;
  for (const Input& input : graph.inputs())
    tensors.emplace(input.value, inputs.tensors[input.value->index()]);
  for (const Tangent& tangent : graph.tangents()) {
    tensors.emplace(tangent.value, tangent.value->type())
        .first->second.assign(inputs.tangent(tangent.value->index()));
  }
  for (const Constant& constant : graph.constants())
    tensors.emplace(constant.value, ops::tensor_of(constant));
  std::vector<size_t> uses(graph.value_count());
  for (const Node* node : graph.nodes()) {
    ops::interpret(*node, tensors);
    for (const Value* operand : node->operands()) {
      if (++uses[operand->id()] == operand->users().size() && operand->exits().empty())
        tensors.erase(operand);
    }
  }
  std::vector<Elements> outputs;
  std::vector<HostTensor> gradients;
  std::map<int, Elements> updates;  // by input
  for (const Phase phase : {Phase::Forward, Phase::Backward}) {
    for (const Exit& exit : graph.exits()) {
      if (exit.phase != phase) continue;
      const HostTensor& tensor = tensors.at(exit.value);
      if (exit.kind == Exit::Kind::Output) outputs.push_back(elements_of(tensor));
      if (exit.kind == Exit::Kind::Gradient) gradients.push_back(tensor);
      if (exit.kind == Exit::Kind::Mutation) updates[exit.input] = elements_of(tensor);
    }
  }
  Observations observations = as_outputs(std::move(outputs));
  add_gradients(graph, gradients, observations);
  for (auto& [input, elements] : updates) {
    inputs.tensors[input].assign(elements.values);
    observations[new_value_name(graph.inputs()[input])] = {std::move(elements)};
  }
  return observations;
}

// Where a plan puts the outputs. Those with their own storage take it from `earlier`, if given.
std::vector<HostTensor> place_outputs(std::span<const graphopt_layout> layouts,
                                      std::vector<HostTensor>& inputs,
                                      const std::vector<HostTensor>& earlier = {}) {
  std::vector<HostTensor> outputs;
  for (const graphopt_layout& layout : layouts) {
    DLTensor tensor = layout.tensor;
    if (layout.storage == GRAPHOPT_OWN_STORAGE) {
      outputs.push_back(earlier.empty() ? HostTensor(tensor, layout.storage_bytes)
                                        : earlier[outputs.size()].view(tensor));
    } else if (layout.storage == GRAPHOPT_OUTPUT_STORAGE) {
      outputs.push_back(outputs[layout.owner].view(tensor));
    } else {
      tensor.byte_offset += inputs[layout.owner].dlpack().byte_offset;
      outputs.push_back(inputs[layout.owner].view(tensor));
    }
  }
  return outputs;
}

void* aligned(std::vector<std::byte>& memory, size_t bytes) {
  memory.resize(bytes + GRAPHOPT_ARENA_ALIGNMENT);
  void* start = memory.data();
  size_t room = memory.size();
  return std::align(GRAPHOPT_ARENA_ALIGNMENT, bytes, start, room);
}

HostTensor stored_weight(const graphopt_library& library, int input) {
  const graphopt_port& port = library.inputs[input];
  HostTensor tensor(DLTensor{.ndim = port.rank,
                             .dtype = port.dtype,
                             .shape = const_cast<int64_t*>(port.example_shape),
                             .strides = const_cast<int64_t*>(port.example_strides)});
  const int64_t count =
      std::reduce(tensor.sizes().begin(), tensor.sizes().end(), int64_t{1}, std::multiplies());
  std::memcpy(tensor.storage(), library.weights[input], count * port.dtype.bits / 8);
  return tensor;
}

// Those of the graph, unless the library has folded some weights into others.
std::vector<HostTensor> inputs_for(const graphopt_library& library, const Graph& graph,
                                   const std::vector<HostTensor>& given) {
  std::vector<HostTensor> tensors;
  auto next = graph.inputs().begin();
  for (int i = 0; i < library.input_count; ++i) {
    next = std::ranges::find(next, graph.inputs().end(), library.inputs[i].name, &Input::label);
    tensors.push_back(next != graph.inputs().end() ? given[(next++)->value->index()]
                                                   : stored_weight(library, i));
  }
  return tensors;
}

class LibraryTrial {
 public:
  LibraryTrial(const Graph& graph, const graphopt_library& api, bool is_archive)
      : graph_(graph), api_(api), is_archive_(is_archive), inputs_(graph, true) {}

  Observations operator()() {
    inputs_.renew_arguments();
    std::vector<HostTensor> inputs = inputs_for(api_, graph_, inputs_.tensors);
    const std::vector<DLTensor> input_list = as_dlpack(inputs);
    const graphopt_plan* obtained = nullptr;
    check(api_.prepare(input_list.data(), &obtained, &error_));
    const Plan plan(obtained, api_.release);

    std::vector<HostTensor> outputs = place_outputs(outputs_of(*plan), inputs);
    std::vector<HostTensor> tangents;
    std::vector<HostTensor> gradients;
    for (int i = 0; i < api_.tangent_count; ++i)
      tangents.emplace_back(plan->tangents[i].tensor).assign(inputs_.tangent(i));
    for (int i = 0; i < api_.gradient_count; ++i) gradients.emplace_back(plan->gradients[i].tensor);
    const std::vector<DLTensor> output_list = as_dlpack(outputs);
    const std::vector<DLTensor> tangent_list = as_dlpack(tangents);
    const std::vector<DLTensor> gradient_list = as_dlpack(gradients);
    const bool is_first = frozen_.empty();
    const graphopt_call call = {input_list.data(),
                                output_list.data(),
                                tangent_list.data(),
                                gradient_list.data(),
                                aligned(arena_, plan->arena_bytes),
                                0,
                                aligned(frozen_, plan->frozen_bytes)};
    // Only once, so that freezing anything that a call changes is found out.
    if (is_first) check(api_.freeze(plan.get(), &call, &error_));
    check(api_.forward(plan.get(), &call, &error_));
    if (api_.has_late_sizes != 0) {
      check(api_.resume(call.arena, &obtained, &error_));
      const Plan settled(obtained, api_.release);
      outputs = place_outputs(outputs_of(*settled), inputs, outputs);
    }
    Observations observations = as_outputs(results_in(outputs));
    if (api_.has_backward != 0) check(api_.backward(plan.get(), &call, &error_));
    add_gradients(graph_, gradients, observations);
    for (const Input* input : watched_inputs(graph_, is_archive_))
      observations[new_value_name(*input)] = {elements_of(inputs_.tensors[input->value->index()])};
    return observations;
  }

 private:
  using Plan = std::unique_ptr<const graphopt_plan, void (*)(const graphopt_plan*)>;

  void check(graphopt_status status) const {
    const std::string message = static_cast<const char*>(error_.message);
    if (status == GRAPHOPT_BAD_ARGUMENT) throw RefusedSizes(message);
    if (status != GRAPHOPT_OK) fail<UnsupportedError>("{}", message);
  }

  [[nodiscard]] std::span<const graphopt_layout> outputs_of(const graphopt_plan& plan) const {
    return {plan.outputs, static_cast<size_t>(api_.output_count)};
  }

  [[nodiscard]] std::vector<Elements> results_in(const std::vector<HostTensor>& outputs) const {
    std::vector<Elements> results;
    if (is_archive_) {
      add_leaves(parse_document(graph_.metadata).at("python").at("result"), outputs, results);
    } else {
      std::ranges::transform(outputs, std::back_inserter(results), elements_of);
    }
    return results;
  }

  const Graph& graph_;
  const graphopt_library& api_;
  bool is_archive_;
  Inputs inputs_;
  std::vector<std::byte> arena_;
  std::vector<std::byte> frozen_;
  graphopt_error error_{};
};

}  // namespace

Trial try_graph(const Graph& graph) {
  return [&graph, inputs = Inputs(graph, true)]() mutable { return run_graph(graph, inputs); };
}

Trial try_original(const Graph& graph, const std::filesystem::path& archive) {
  static const auto open = reinterpret_cast<decltype(&graphopt_open_original)>(
      libtorch::readers_function("graphopt_open_original"));
  std::unique_ptr<OriginalModel> opened;
  open(archive, graph, opened);
  return [&graph, model = std::shared_ptr(std::move(opened)),
          inputs = Inputs(graph, false)]() mutable {
    inputs.renew_arguments();
    std::vector<DLTensor> arguments;
    for (const Input& input : graph.inputs()) {
      if (input.role == Input::Role::Argument)
        arguments.push_back(inputs.tensors[input.value->index()].dlpack());
    }
    Observations observations = as_outputs(model->call(arguments));
    for (const Input* input : watched_inputs(graph, true)) {
      std::optional<Elements> elements = input->role == Input::Role::Argument
                                             ? elements_of(inputs.tensors[input->value->index()])
                                             : model->stored(input->label);
      if (elements) observations[new_value_name(*input)] = {*std::move(elements)};
    }
    return observations;
  };
}

Trial try_library(const Graph& graph, const graphopt_library& library, bool is_archive) {
  return LibraryTrial(graph, library, is_archive);
}

std::vector<std::string> run_on_stored_weights(const std::string& image) {
  const graphopt_library& library = load_for_trial(image);
  std::vector<DLTensor> inputs;
  for (const graphopt_port& port : std::span(library.inputs, library.input_count)) {
    inputs.push_back({const_cast<void*>(library.weights[inputs.size()]),
                      {kDLCPU, 0},
                      port.rank,
                      port.dtype,
                      const_cast<int64_t*>(port.example_shape),
                      const_cast<int64_t*>(port.example_strides),
                      0});
  }
  graphopt_error error{};
  const auto check = [&](graphopt_status status) {
    if (status != GRAPHOPT_OK) fail("{}", static_cast<const char*>(error.message));
  };
  const graphopt_plan* obtained = nullptr;
  check(library.prepare(inputs.data(), &obtained, &error));
  const std::unique_ptr<const graphopt_plan, decltype(library.release)> plan(obtained,
                                                                             library.release);
  std::vector<std::string> storages(library.output_count);
  std::vector<DLTensor> outputs;
  for (std::string& storage : storages) {
    const graphopt_layout& layout = plan->outputs[outputs.size()];
    storage.resize(layout.storage_bytes);
    outputs.emplace_back(layout.tensor).data = storage.data();
  }
  std::vector<std::byte> arena;
  std::vector<std::byte> frozen;
  const graphopt_call call = {.inputs = inputs.data(),
                              .outputs = outputs.data(),
                              .arena = aligned(arena, plan->arena_bytes),
                              .frozen = aligned(frozen, plan->frozen_bytes)};
  check(library.freeze(plan.get(), &call, &error));
  check(library.forward(plan.get(), &call, &error));
  return storages;
}

const graphopt_library& load_for_trial(const std::string& image) {
  const TemporaryDirectory folder;
  write_file(folder.path() / "trial.so", image);
  void* handle = dlopen((folder.path() / "trial.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (handle == nullptr) fail<SystemError>("cannot load the library to verify it: {}", dlerror());
  return *reinterpret_cast<graphopt_entry_function>(dlsym(handle, GRAPHOPT_ENTRY_NAME))();
}

}  // namespace graphopt
