#include "bridge/bridge.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bridge/arguments.h"
#include "bridge/cuda.h"
#include "bridge/dtypes.h"
#include "bridge/operands.h"
#include "bridge/store.h"
#include "bridge/torch_version.h"

struct GraphoptTorchCall {
  std::string name;
  c10::OperatorHandle op;
  size_t tensor_count;
  std::vector<graphopt::bridge::Argument> arguments;
  std::vector<bool> is_written;  // by tensor
  bool is_custom = false;
  bool starts = false;  // a collective, which a later call finishes
  bool finishes = false;
  std::vector<size_t> host_results, host_arguments;
};

namespace graphopt::bridge {
namespace {

// No exception may reach a caller, which could be C.
template <class Function>
int guarded(const std::string& op, graphopt_error* error, Function function) noexcept {
  const auto report = [&](graphopt_status status, const char* message) {
    if (error != nullptr) {
      std::snprintf(error->message, sizeof error->message, "%s%s%s", op.c_str(),
                    op.empty() ? "" : ": ", message);
    }
    return status;
  };
  try {
    function();
    return GRAPHOPT_OK;
  } catch (const c10::IndexError& failure) {
    return report(GRAPHOPT_BAD_INDEX, failure.what_without_backtrace());
  } catch (const c10::Error& failure) {
    return report(GRAPHOPT_FAILED, failure.what_without_backtrace());
  } catch (const std::exception& failure) {
    return report(GRAPHOPT_FAILED, failure.what());
  } catch (...) {
    return report(GRAPHOPT_FAILED, "an exception of unknown type");
  }
}

// Takes aten.sort.default, aten::sort.stable or aten::sort.
std::optional<c10::OperatorHandle> find_op(std::string name) {
  if (const size_t dot = name.find('.'); name.find("::") == name.npos && dot != name.npos) {
    name.replace(dot, 1, "::");
  }
  const size_t dot = name.find('.');
  const std::string overload = dot == name.npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), overload == "default" ? "" : overload});
}

// Arguments are passed by position. A declaration may name them as it likes, but one that has the
// registered names in another order would swap them.
void check_order_of_names(const nlohmann::json& declared, const c10::FunctionSchema& schema) {
  for (size_t i = 0; i < declared.size(); ++i) {
    const auto name = declared[i].get<std::string>();
    const std::optional<int> position = schema.argumentIndexWithName(name);
    TORCH_CHECK(!position || std::cmp_equal(*position, i), "it is declared with '", name,
                "' as argument ", i + 1, ", but is registered as ", schema);
  }
}

GraphoptTorchCall parse_call(const nlohmann::json& text) {
  const auto name = text.at("op").get<std::string>();
  const auto op = find_op(name);
  TORCH_CHECK(op, "no such op is registered in this process");
  TORCH_CHECK(!op->hasTag(at::Tag::inplace_view),
              "an op that changes a tensor's storage, sizes or strides is not supported");
  GraphoptTorchCall call{name, *op, text.at("tensors").get<size_t>(), {}};
  call.is_written.resize(call.tensor_count);
  const std::string& space = op->operator_name().name;
  call.is_custom = !space.starts_with("aten::") && !space.starts_with("prims::") &&
                   !space.starts_with("_c10d_functional");
  call.starts = text.value("starts", false);
  call.finishes = text.value("finishes", false);
  call.host_results = text.value("host_results", std::vector<size_t>());
  call.host_arguments = text.value("host_arguments", std::vector<size_t>());
  const auto& parameters = op->schema().arguments();
  const auto& values = text.at("args");
  TORCH_CHECK(values.is_array() && values.size() == parameters.size(), "expected ",
              parameters.size(), " arguments, found ", values.dump());
  if (text.contains("names")) check_order_of_names(text.at("names"), op->schema());
  for (size_t i = 0; i < parameters.size(); ++i) {
    call.arguments.push_back(parse_argument(values[i], parameters[i], call.tensor_count));
    if (parameters[i].alias_info() == nullptr || !parameters[i].alias_info()->isWrite()) continue;
    for (const auto& value :
         values[i].is_array() ? values[i] : nlohmann::json::array({values[i]})) {
      if (value.contains("tensor")) call.is_written.at(value["tensor"].get<size_t>()) = true;
    }
  }
  return call;
}

thread_local const std::vector<at::Tensor>* lent_tensors = nullptr;
thread_local const GraphoptTorchOffer* open_offer = nullptr;

// Where a call's tensors are held. Without a store, none is.
struct Holding {
  GraphoptTorchStore* store = nullptr;
  const int* numbers = nullptr;

  [[nodiscard]] Holding after(size_t count) const {
    return store != nullptr ? Holding{store, numbers + count} : Holding();
  }
};

void flatten(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isNone()) {
    tensors.emplace_back();
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) flatten(item, tensors);
  }
}

std::vector<at::Tensor> dispatch(const GraphoptTorchCall& call, c10::Stack stack) {
  call.op.callBoxed(stack);
  std::vector<at::Tensor> results;
  for (const c10::IValue& value : stack) flatten(value, results);
  return results;
}

// A collective, or a custom op that starts one, returns before its results are ready and while it
// still reads its operands. Waiting for any other tensor does nothing.
std::vector<at::Tensor> awaited(const GraphoptTorchCall& call, std::vector<at::Tensor> results) {
  if (call.name.starts_with("aten.")) return results;
  static const auto wait = find_op("_c10d_functional::wait_tensor");
  for (const at::Tensor& result : results) {
    if (!wait || !result.defined()) continue;
    c10::Stack stack = {result};
    wait->callBoxed(stack);
  }
  return results;
}

c10::Stack stack_of(const GraphoptTorchCall& call, const Slots& slots) {
  c10::Stack stack;
  stack.reserve(call.arguments.size());
  for (const Argument& argument : call.arguments) stack.push_back(argument(slots));
  for (const size_t position : call.host_arguments) {
    const at::Tensor tensor = stack.at(position).toTensor();
    if (tensor.is_cuda() && !is_capturing(tensor.device())) stack[position] = tensor.cpu();
  }
  return stack;
}

// The graph has been differentiated and cast already.
struct BelowAutograd {
  c10::AutoGradMode no_grad{false};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

void deliver(const GraphoptTorchCall& call, std::vector<at::Tensor> results,
             std::span<const DLTensor> destinations, Holding holding) {
  TORCH_CHECK(results.size() == destinations.size(), "expected ", destinations.size(),
              " results, found ", results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const at::Tensor destination = borrow(destinations[i]);
    if (!destination.defined()) continue;
    const at::Tensor& result = results[i];
    TORCH_CHECK(result.defined(), "result ", i, " is undefined");
    // ATen's Meta kernels give some statistics another precision than its CPU kernels do.
    const bool may_convert = i > 0 && call.name.starts_with("aten.") &&
                             result.is_floating_point() && destination.is_floating_point();
    TORCH_CHECK((may_convert || result.dtype() == destination.dtype()) &&
                    result.sizes() == destination.sizes(),
                "result ", i, " should be ", destination.scalar_type(), destination.sizes(),
                ", but is ", result.scalar_type(), result.sizes());
    if (holding.store == nullptr) {
      destination.copy_(result);
    } else {
      holding.store->receive(std::move(results[i]), destinations[i], holding.numbers[i],
                             std::ranges::count(call.host_results, i) > 0);
    }
  }
}

// The results of the collectives that have started, by the address that stands for each.
thread_local std::unordered_map<const void*, at::Tensor> running_collectives;

// The collective gets copies, since the library goes on to reuse its operands' memory.
void start_collective(const GraphoptTorchCall& call, std::span<const DLTensor> tensors,
                      const int64_t* integers, const double* reals) {
  std::vector<at::Tensor> copies;
  for (const DLTensor& operand : tensors.first(call.tensor_count))
    copies.push_back(borrow(operand).clone(c10::MemoryFormat::Contiguous));
  running_collectives[tensors.back().data] =
      dispatch(call, stack_of(call, {copies, integers, reals})).at(0);
}

void finish_collective(const GraphoptTorchCall& call, std::span<const DLTensor> tensors,
                       Holding holding) {
  auto running = running_collectives.extract(tensors.front().data);
  TORCH_CHECK(running, "this thread has not started its collective");
  deliver(call, dispatch(call, {std::move(running.mapped())}), tensors.subspan(1),
          holding.after(1));
}

void run(const GraphoptTorchCall& call, std::span<const DLTensor> tensors, const int64_t* integers,
         const double* reals, Holding holding) {
  TORCH_CHECK(tensors.size() >= call.tensor_count, "expected ", call.tensor_count,
              " tensors, found ", tensors.size());
  const BelowAutograd below_autograd;
  // Empty tensors may share an address, and there is nothing to wait for in them.
  if (call.starts && borrow(tensors.back()).numel() > 0)
    return start_collective(call, tensors, integers, reals);
  if (call.finishes && borrow(tensors.front()).numel() > 0)
    return finish_collective(call, tensors, holding);
  c10::SmallVector<const c10::Storage*> held;
  for (size_t i = 0; holding.store != nullptr && i < call.tensor_count; ++i)
    held.push_back(holding.numbers[i] >= 0 ? &(*holding.store)[holding.numbers[i]] : nullptr);
  const Operands operands(tensors.first(call.tensor_count), call.is_custom ? lent_tensors : nullptr,
                          {held.data(), held.size()});
  std::vector<at::Tensor> results =
      awaited(call, dispatch(call, stack_of(call, {operands.tensors(), integers, reals})));
  operands.write_back(call.is_written);
  deliver(call, std::move(results), tensors.subspan(call.tensor_count),
          holding.after(call.tensor_count));
}

std::vector<at::Tensor> infer(const GraphoptTorchCall& call, const DLTensor* tensors,
                              const int64_t* integers, const double* reals) {
  const BelowAutograd below_autograd;
  std::vector<at::Tensor> borrowed;
  for (const DLTensor& tensor : std::span(tensors, call.tensor_count))
    borrowed.push_back(borrow(tensor, /*is_meta=*/true));
  c10::Stack stack = stack_of(call, {borrowed, integers, reals});
  // A factory op is told where to run by an argument.
  const auto& parameters = call.op.schema().arguments();
  for (size_t i = 0; i < stack.size(); ++i) {
    if (c10::DeviceObjType::get()->isSubtypeOf(*parameters[i].type())) {
      stack[i] = c10::Device(c10::kMeta);
    }
  }
  return dispatch(call, std::move(stack));
}

DLTensor type_of(const at::Tensor& tensor) {
  return {.device = {kDLCPU, 0},
          .ndim = static_cast<int32_t>(tensor.dim()),
          .dtype = to_dlpack(tensor.scalar_type()),
          .shape = const_cast<int64_t*>(tensor.sizes().data()),
          .strides = const_cast<int64_t*>(tensor.strides().data()),
          .byte_offset = static_cast<uint64_t>(tensor.storage_offset() * tensor.element_size())};
}

}  // namespace
}  // namespace graphopt::bridge

using namespace graphopt::bridge;

const char* graphopt_torch_schema(const char* op) {
  thread_local std::string schema;
  schema.clear();
  guarded({}, nullptr, [&] {
    if (const auto handle = find_op(op)) schema = c10::toString(handle->schema());
  });
  return schema.empty() ? nullptr : schema.c_str();
}

const char* graphopt_torch_tags(const char* op) {
  const char* names = nullptr;
  guarded({}, nullptr, [&] {
    // libtorch cannot name its tags, and their numbers differ between its versions.
    if (const auto handle = find_op(op))
      names = handle->hasTag(at::Tag::nondeterministic_seeded) ? "nondeterministic_seeded" : "";
  });
  return names;
}

int graphopt_torch_differentiates(const char* op) {
  using Key = c10::DispatchKey;
  bool has_kernel = false;
  guarded({}, nullptr, [&] {
    const auto handle = find_op(op);
    for (const Key key : {Key::Autograd, Key::AutogradCPU, Key::CompositeImplicitAutograd})
      has_kernel = has_kernel || (handle && handle->hasKernelForDispatchKey(key));
  });
  return static_cast<int>(has_kernel);
}

GraphoptTorchCall* graphopt_torch_prepare(const char* call, graphopt_error* error) {
  GraphoptTorchCall* prepared = nullptr;
  std::string op;
  guarded(op, error, [&] {
    check_torch_version();
    const auto text = nlohmann::json::parse(call);
    op = text.at("op").get<std::string>();
    prepared = new GraphoptTorchCall(parse_call(text));
  });
  return prepared;
}

void graphopt_torch_release(GraphoptTorchCall* call) { delete call; }

int graphopt_torch_run(const GraphoptTorchCall* call, const DLTensor* tensors, int tensor_count,
                       const int64_t* integers, const double* reals, graphopt_error* error) {
  return guarded(call->name, error, [&] {
    run(*call, {tensors, static_cast<size_t>(tensor_count)}, integers, reals, {});
  });
}

int graphopt_torch_run_holding(GraphoptTorchStore* store, const int* held,
                               const GraphoptTorchCall* call, const DLTensor* tensors,
                               int tensor_count, const int64_t* integers, const double* reals,
                               graphopt_error* error) {
  return guarded(call->name, error, [&] {
    run(*call, {tensors, static_cast<size_t>(tensor_count)}, integers, reals, {store, held});
  });
}

int graphopt_torch_open(int count, DLDevice device, GraphoptTorchStore** store, int* lasts,
                        graphopt_error* error) {
  return guarded({}, error, [&] {
    *store = new GraphoptTorchStore(count, device_of(device), std::exchange(open_offer, nullptr));
    *lasts = static_cast<int>((*store)->lasts());
  });
}

void graphopt_torch_close(GraphoptTorchStore* store) { delete store; }

int graphopt_torch_hold(GraphoptTorchStore* store, int number, int64_t bytes, void** data,
                        graphopt_error* error) {
  return guarded({}, error, [&] {
    c10::Storage& storage = (*store)[number];
    if (!storage) storage = new_storage(bytes, store->device());
    TORCH_CHECK(std::cmp_greater_equal(storage.nbytes(), bytes),
                "an op has shrunk the storage of an argument that is still in use");
    // Nothing writes to a storage once an op may have shared it, so it need not be mutable.
    *data = const_cast<void*>(storage.data());
  });
}

void graphopt_torch_drop(GraphoptTorchStore* store, int number) { (*store)[number] = {}; }

void graphopt_torch_offer(const GraphoptTorchOffer* offer) { open_offer = offer; }

const void* graphopt_torch_lend(const void* tensors) {
  return std::exchange(lent_tensors, static_cast<const std::vector<at::Tensor>*>(tensors));
}

int graphopt_torch_stream(DLDevice device, void** stream, graphopt_error* error) {
  return guarded({}, error, [&] { *stream = current_stream(device_of(device)); });
}

int graphopt_torch_infer(const GraphoptTorchCall* call, const DLTensor* tensors,
                         const int64_t* integers, const double* reals,
                         void (*receive)(void* context, const DLTensor* result), void* context,
                         graphopt_error* error) {
  return guarded(call->name, error, [&] {
    for (const at::Tensor& result : infer(*call, tensors, integers, reals)) {
      const DLTensor type = result.defined() ? type_of(result) : DLTensor{};
      receive(context, result.defined() ? &type : nullptr);
    }
  });
}
