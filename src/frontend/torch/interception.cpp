#include "frontend/torch/interception.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "format/weights.h"
#include "frontend/torch/stacks.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

using c10::IValue;
using c10::TypeKind;

// It comes before autograd and autocast, and nothing in libtorch uses it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// In the order of c10::MemoryFormat.
constexpr std::array kFormats = {"contiguous_format", "preserve_format", "channels_last",
                                 "channels_last_3d"};

thread_local const Interception* current = nullptr;

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard pause(kKey);  // Recording may run real ops.
  current->record(op.schema(), *stack);
}

void register_fallback() {
  static const torch::Library library = [] {
    torch::Library made(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    made.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
    return made;
  }();
}

const c10::Type& without_optional(const c10::Type& type) {
  return type.kind() == TypeKind::OptionalType ? *type.containedType(0) : type;
}

Arg enumeration(int64_t value, TypeKind kind) {
  if (kind == TypeKind::ScalarTypeType) return from_torch(static_cast<c10::ScalarType>(value));
  if (kind == TypeKind::MemoryFormatType) return Tag{Tag::Kind::MemoryFormat, kFormats.at(value)};
  if (value != static_cast<int64_t>(c10::kStrided))
    fail<UnsupportedError>("sparse tensors are not supported");
  return Tag{Tag::Kind::Layout, "strided"};
}

IValue from_tag(const Tag& tag) {
  if (tag.kind == Tag::Kind::Device) return c10::Device(tag.name);
  if (tag.kind == Tag::Kind::Layout) return c10::kStrided;
  return static_cast<int64_t>(std::ranges::find(kFormats, tag.name) - kFormats.begin());
}

}  // namespace

Interception::Interception(Recorder& recorder, Importer importer)
    : recorder_(recorder), importer_(std::move(importer)) {
  register_fallback();
}

void Interception::divert(const std::function<void()>& action) const {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard guard(keys.included_.add(kKey),
                                               keys.excluded_.remove(kKey));
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(current, this)] { current = outer; });
  action();
}

Value* Interception::to_value(const at::Tensor& tensor) const {
  if (Value* value = value_behind(tensor)) return value;
  if (importer_) return importer_(tensor);
  auto [type, storage] = contents_of(tensor);
  return recorder_.add_literal(type, std::move(storage));
}

Arg Interception::to_arg(const IValue& value, const c10::Type& type) const {
  const TypeKind kind = without_optional(type).kind();
  if (value.isNone()) return {};
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return {};
    if (value_behind(tensor) != nullptr || !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      return to_value(tensor);
    return to_arg(tensor.item(), type);
  }
  if (kind == TypeKind::ScalarTypeType || kind == TypeKind::MemoryFormatType ||
      kind == TypeKind::LayoutType)
    return enumeration(value.toInt(), kind);
  if (const auto number = number_behind(value)) {
    if (auto plain = readers::to_arg(*number)) return *std::move(plain);
    return recorder_.assume(std::get<Condition>(*number), "the model branches on its sizes");
  }
  if (value.isComplexDouble()) return std::complex<double>(value.toComplexDouble());
  if (value.isString()) return value.toStringRef();
  if (value.isDevice()) {
    const std::string device = importer_ ? "cpu" : value.toDevice().str();
    return Tag{Tag::Kind::Device, recorder_.derivative_device.value_or(device)};
  }
  if (value.isGenerator()) {
    fail<UnsupportedError>(
        "an op draws from a generator of its own\n  help: leave out generator=, and call "
        "torch.manual_seed before the model");
  }
  if (!value.isList()) fail<UnsupportedError>("an op takes or gives a {}", value.tagKind());
  const c10::Type& element =
      kind == TypeKind::ListType ? *without_optional(type).containedType(0) : type;
  Arg::List elements;
  for (const IValue& item : value.toListRef()) elements.push_back(to_arg(item, element));
  return elements;
}

void Interception::record(const c10::FunctionSchema& schema, torch::jit::Stack& stack) const {
  const std::vector<c10::Argument>& parameters = schema.arguments();
  const std::vector<IValue> given = torch::jit::pop(stack, parameters.size());
  std::vector<Arg> args;
  for (size_t i = 0; i < given.size(); ++i)
    args.push_back(to_arg(given[i], *parameters[i].real_type()));
  const std::string overload = schema.overload_name().empty() ? "default" : schema.overload_name();
  const Op& op = recorder_.graph().ops().get(schema.name() + "." + overload);
  const Results results = recorder_.call(op, op.schema.bind(args));

  // An op that returns its argument returns that very tensor.
  const auto tensor = [&](Value* value) {
    const auto same = std::ranges::find(args, Arg(value));
    return same != args.end() ? given[same - args.begin()].toTensor() : stand_in(recorder_, value);
  };
  auto written = parameters.begin();
  for (size_t i = 0; const Arg& arg : nested_as_returns(schema, results)) {
    const c10::Argument& result = schema.returns()[i++];
    const bool is_list = arg.is<Arg::List>();
    const auto is_written = [](const c10::Argument& x) {
      return x.alias_info() != nullptr && x.alias_info()->isWrite();
    };
    if (is_written(result) && !is_list) {
      written = std::find_if(written, parameters.end(), is_written);
      const auto index = written++ - parameters.begin();
      if (arg != args[index]) rebind(given[index].toTensor(), arg.as<Value*>());
      stack.push_back(given[index]);
    } else {
      stack.push_back(from_arg(recorder_, arg, result.real_type(), tensor));
    }
  }
}

IValue from_arg(Recorder& recorder, const Arg& arg, const c10::TypePtr& type,
                const std::function<at::Tensor(Value*)>& tensor) {
  const c10::Type& plain = without_optional(*type);
  if (arg.is_none()) return type->kind() == TypeKind::TensorType ? at::Tensor() : IValue();
  if (arg.is<Value*>()) return tensor(arg.as<Value*>());
  if (arg.is<std::string>()) return arg.as<std::string>();
  if (arg.is<DType>()) return to_torch(arg.as<DType>());
  if (arg.is<Tag>()) return from_tag(arg.as<Tag>());
  if (arg.is<Arg::List>()) {
    const c10::TypePtr element = plain.containedType(0);
    c10::impl::GenericList list(element);
    for (const Arg& item : arg.as<Arg::List>())
      list.push_back(from_arg(recorder, item, element, tensor));
    return list;
  }
  IValue number = arg.is<std::complex<double>>()
                      ? IValue(c10::complex<double>(arg.as<std::complex<double>>()))
                      : stand_in(recorder, to_number(arg).value());
  if (plain.kind() != TypeKind::TensorType) return number;
  if (number.toScalar().isSymbolic()) return tensor(recorder.tensor_of(to_number(arg).value()));
  return at::native::wrapped_scalar_tensor(number.toScalar());
}

std::pair<TensorType, std::string> contents_of(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach().resolve_conj().resolve_neg();
  const TensorType found = type_of(plain);
  const TensorType type = dense_type_like(found);
  const c10::Storage& storage = plain.storage();
  return {type, relaid({static_cast<const char*>(storage.data()), storage.nbytes()}, found, type)};
}

void rethrow_torch_error() {
  try {
    throw;
  } catch (const Error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const c10::Error& error) {
    const std::string& message = error.msg();
    const auto mentions = [&](const char* word) { return message.find(word) != std::string::npos; };
    const bool is_a_limit =
        dynamic_cast<const c10::NotImplementedError*>(&error) != nullptr ||
        std::ranges::any_of(std::array{"storage", "ymbolic", "SymInt", "NYI"}, mentions);
    if (is_a_limit) fail<UnsupportedError>("{}", message);
    fail("{}", message);
  } catch (const std::exception& error) {
    fail("{}", error.what());
  }
}

}  // namespace graphopt::readers
