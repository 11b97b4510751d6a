#include "driver/trial.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "driver/host_tensor.h"
#include "graphopt/abi.h"
#include "ir/consumers.h"
#include "ops/torch_ops.h"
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

std::vector<HostTensor> made_up_inputs(const Graph& graph) {
  std::vector<HostTensor> tensors;
  for (const Input& input : graph.inputs()) {
    const uint64_t seed = tensors.size();
    tensors.emplace_back(input.value->type())
        .assign(input.integer ? std::vector{static_cast<double>(input.integer->example())}
                              : made_up(*input.value, input.role, seed));
  }
  return tensors;
}

std::vector<double> made_up_tangent(const Graph& graph, size_t index) {
  return made_up(*graph.tangents()[index].value, Input::Role::Argument,
                 graph.inputs().size() + index);
}

// `tensor` is given each exit, and its place among those of its kind.
std::vector<Observation> observe(const Graph& graph,
                                 const std::function<HostTensor(const Exit&, size_t)>& tensor) {
  std::vector<Observation> observations;
  for (const Exit::Kind kind : {Exit::Kind::Output, Exit::Kind::Gradient, Exit::Kind::Mutation}) {
    const std::vector<Exit> exits = graph.exits(kind);
    for (size_t i = 0; i < exits.size(); ++i) {
      const Exit& exit = exits[i];
      std::string name = fmt::format("output {}", i);
      if (kind != Exit::Kind::Output) {
        name =
            fmt::format("the {} of '{}'", kind == Exit::Kind::Gradient ? "gradient" : "new value",
                        graph.inputs()[exit.input].label);
      }
      const bool is_overwritten =
          kind == Exit::Kind::Mutation && std::ranges::any_of(exits, [&](const Exit& other) {
            return other.input == exit.input && other.phase > exit.phase;
          });
      if (!is_overwritten)
        observations.push_back({std::move(name), kind, tensor(exit, i).elements()});
    }
  }
  return observations;
}

std::vector<DLTensor> as_dlpack(std::vector<HostTensor>& tensors) {
  std::vector<DLTensor> list;
  std::ranges::transform(tensors, std::back_inserter(list), &HostTensor::dlpack);
  return list;
}

const graphopt_library& load(const std::string& image) {
  const TemporaryDirectory folder;
  write_file(folder.path() / "trial.so", image);
  void* handle = dlopen((folder.path() / "trial.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (handle == nullptr) fail<SystemError>("cannot load the library to verify it: {}", dlerror());
  return *reinterpret_cast<graphopt_entry_function>(dlsym(handle, GRAPHOPT_ENTRY_NAME))();
}

}  // namespace

std::vector<Observation> try_in_torch(const Graph& graph) {
  std::map<const Value*, HostTensor> tensors;
  const std::vector<HostTensor> inputs = made_up_inputs(graph);
  for (const Input& input : graph.inputs())
    tensors.emplace(input.value, inputs[input.value->index()]);
  for (const Tangent& tangent : graph.tangents()) {
    tensors.emplace(tangent.value, tangent.value->type())
        .first->second.assign(made_up_tangent(graph, tangent.value->index()));
  }
  for (const auto& [value, bytes] : graph.constants()) {
    std::memcpy(tensors.emplace(value, value->type()).first->second.storage(), bytes->data(),
                bytes->size());
  }
  std::vector<size_t> uses(graph.value_count());
  for (const Node* node : graph.nodes()) {
    for (const Value* result : node->results()) {
      if (result == nullptr) continue;
      tensors.emplace(result, node->is_view() ? tensors.at(node->operands()[0]).view(result->type())
                                              : HostTensor(result->type()));
    }
    if (!node->is_view()) {
      in_context([&] { return describe(*node); },
                 [&] {
                   ops::run_at_example_sizes(
                       *node, [&](const Value& value) { return tensors.at(&value).dlpack(); });
                 });
    }
    for (const Value* operand : node->operands()) {
      if (++uses[operand->id()] == operand->users().size() && operand->exits().empty())
        tensors.erase(operand);
    }
  }
  return observe(graph, [&](const Exit& exit, size_t) { return tensors.at(exit.value); });
}

std::vector<Observation> try_library(const Graph& graph, const std::string& library) {
  const graphopt_library& api = load(library);
  graphopt_error error{};
  const auto check = [&](graphopt_status status) {
    if (status != GRAPHOPT_OK)
      fail<UnsupportedError>("{}", static_cast<const char*>(error.message));
  };
  std::vector<HostTensor> inputs = made_up_inputs(graph);
  const std::vector<DLTensor> input_list = as_dlpack(inputs);
  const graphopt_plan* prepared = nullptr;
  check(api.prepare(input_list.data(), &prepared, &error));
  const std::unique_ptr<const graphopt_plan, void (*)(const graphopt_plan*)> plan(prepared,
                                                                                  api.release);

  std::vector<HostTensor> outputs;
  for (const graphopt_layout& layout : std::span(plan->outputs, api.output_count)) {
    DLTensor tensor = layout.tensor;
    if (layout.storage == GRAPHOPT_OWN_STORAGE) {
      outputs.emplace_back(tensor, layout.storage_bytes);
    } else if (layout.storage == GRAPHOPT_OUTPUT_STORAGE) {
      outputs.push_back(outputs[layout.owner].view(tensor));
    } else {
      tensor.byte_offset += input_list[layout.owner].byte_offset;
      outputs.push_back(inputs[layout.owner].view(tensor));
    }
  }
  std::vector<HostTensor> tangents;
  std::vector<HostTensor> gradients;
  for (int i = 0; i < api.tangent_count; ++i)
    tangents.emplace_back(plan->tangents[i].tensor).assign(made_up_tangent(graph, i));
  for (int i = 0; i < api.gradient_count; ++i) gradients.emplace_back(plan->gradients[i].tensor);

  const auto aligned = [](std::vector<std::byte>& memory, size_t bytes) {
    memory.resize(bytes + GRAPHOPT_ARENA_ALIGNMENT);
    void* start = memory.data();
    size_t room = memory.size();
    return std::align(GRAPHOPT_ARENA_ALIGNMENT, bytes, start, room);
  };
  std::vector<std::byte> arena;
  std::vector<std::byte> frozen;
  const std::vector<DLTensor> output_list = as_dlpack(outputs);
  const std::vector<DLTensor> tangent_list = as_dlpack(tangents);
  const std::vector<DLTensor> gradient_list = as_dlpack(gradients);
  const graphopt_call call = {input_list.data(),
                              output_list.data(),
                              tangent_list.data(),
                              gradient_list.data(),
                              aligned(arena, plan->arena_bytes),
                              0,
                              aligned(frozen, plan->frozen_bytes)};
  check(api.freeze(plan.get(), &call, &error));
  check(api.forward(plan.get(), &call, &error));
  if (api.has_backward != 0) check(api.backward(plan.get(), &call, &error));
  return observe(graph, [&](const Exit& exit, size_t index) {
    if (exit.kind == Exit::Kind::Mutation) return inputs[exit.input];
    return (exit.kind == Exit::Kind::Output ? outputs : gradients)[index];
  });
}

}  // namespace graphopt
