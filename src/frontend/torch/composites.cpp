#include "frontend/torch/composites.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "frontend/torch/interception.h"
#include "frontend/torch/probing.h"
#include "frontend/torch/stacks.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;

// Zeros suit indices, and small positive numbers most else.
at::Tensor made_up(const TensorType& type) {
  const auto fixed = [&](const Shape& values) {
    std::vector<int64_t> numbers;
    for (const Sym& each : values) numbers.push_back(each.example());
    return numbers;
  };
  const std::vector<int64_t> sizes = fixed(type.sizes);
  const std::vector<int64_t> strides = fixed(type.strides);
  int64_t end = type.offset.example() + 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    end += std::max<int64_t>(sizes[dim] - 1, 0) * strides[dim];
  const c10::ScalarType dtype = to_torch(type.dtype);
  return at::full({end}, c10::isFloatingType(dtype) ? 0.5 : 0, dtype)
      .as_strided(sizes, strides, type.offset.example());
}

void set_default_dtype(DType dtype) {
  if (c10::get_default_dtype_as_scalartype() != to_torch(dtype))
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(to_torch(dtype)));
}

}  // namespace

bool is_composite(const Op& op) {
  const auto handle = find_op(op.name());
  return handle && handle->hasKernelForDispatchKey(kComposite) &&
         !handle->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !handle->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

Results expand_composite(Recorder& recorder, const Op& op, const std::vector<Arg>& args) try {
  const c10::OperatorHandle handle = find_op(op.name()).value();
  const Interception interception(recorder);
  torch::jit::Stack stack = stack_of(recorder, handle.schema(), args,
                                     [&](Value* value) { return stand_in(recorder, value); });
  interception.divert([&] { handle.callBoxedForDispatchKey(kComposite, stack); });
  Results results;
  for (size_t i = 0; i < stack.size(); ++i) {
    const Arg result = interception.to_arg(stack[i], *handle.schema().returns().at(i).real_type());
    const Arg::List items = result.is<Arg::List>() ? result.as<Arg::List>() : Arg::List{result};
    results.insert(results.end(), items.begin(), items.end());
  }
  return results;
} catch (...) {
  rethrow_torch_error();
}

bool has_late_sizes(const Op& op) {
  const auto handle = find_op(op.name());
  return handle && handle->hasTag(at::Tag::dynamic_output_shape);
}

Types types_by_running(Recorder& recorder, const Call& call) {
  const std::string name = short_op_name(call.op());
  if (has_late_sizes(call.op()))
    fail<UnsupportedError>("the sizes of {} depend on the values in a tensor", name);
  const auto handle = find_op(call.op().name());
  if (!handle) fail<UnsupportedError>("the types of {} cannot be inferred", name);
  try {
    const c10::AutoGradMode without_gradients(false);
    return types_by_probing(call, [&](const Call& fixed) {
      torch::jit::Stack stack = stack_of(recorder, handle->schema(), fixed.args(),
                                         [](const Value* value) { return made_up(value->type()); });
      handle->callBoxed(stack);
      Types types;
      for (const at::Tensor& result : flattened(stack)) {
        types.push_back(result.defined() ? std::optional(type_of(result)) : std::nullopt);
        if (result.defined()) types.back()->offset = 0;
      }
      return types;
    });
  } catch (const c10::Error& error) {
    fail<UnsupportedError>("the types of {} cannot be inferred: {}", name, error.msg());
  } catch (const Error& error) {
    error.rethrow_in(name);
  }
}

std::vector<RealResult> run_on_made_up_data(
    Recorder& recorder, const Op& op, const std::vector<Arg>& args,
    const std::function<TensorType(const Value*)>& layout_of) try {
  const auto handle = find_op(op.name());
  if (!handle || op.name_space() != "aten") return {};  // A custom op may have effects.
  const c10::AutoGradMode without_gradients(false);
  torch::jit::Stack stack = stack_of(recorder, handle->schema(), args,
                                     [&](const Value* value) { return made_up(layout_of(value)); });
  const at::Tensor first =
      !stack.empty() && stack[0].isTensor() ? stack[0].toTensor() : at::Tensor();
  handle->callBoxed(stack);
  std::vector<RealResult> results;
  for (const at::Tensor& result : flattened(stack)) {
    RealResult& found = results.emplace_back();
    if (result.defined()) found = {type_of(result), first.defined() && result.is_alias_of(first)};
  }
  return results;
} catch (const c10::Error&) {
  return {};
}

bool changes_metadata(const Op& op) {
  const auto handle = find_op(op.name());
  return handle && handle->hasTag(at::Tag::inplace_view);
}

DefaultDtype::DefaultDtype(DType dtype)
    : outer_(from_torch(c10::get_default_dtype_as_scalartype())) {
  set_default_dtype(dtype);
}

DefaultDtype::~DefaultDtype() { set_default_dtype(outer_); }

std::string overload_without_out(const Op& op) {
  const c10::FunctionSchema schema = find_op(op.name()).value().schema();
  std::vector<c10::Argument> wanted = schema.arguments();
  std::erase_if(wanted, [](const c10::Argument& x) { return x.is_out(); });
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name != schema.name()) continue;
    const auto other = c10::Dispatcher::singleton().findSchema(name);
    if (other && std::ranges::equal(other->schema().arguments(), wanted, same))
      return name.name + "." + (name.overload_name.empty() ? "default" : name.overload_name);
  }
  return "";
}

}  // namespace graphopt::readers
