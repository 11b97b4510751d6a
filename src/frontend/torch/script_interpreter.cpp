#include "frontend/torch/script_interpreter.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <ranges>

#include "frontend/torch/conventions.h"
#include "frontend/torch/effects.h"
#include "frontend/torch/script_containers.h"
#include "frontend/torch/script_numbers.h"
#include "frontend/torch/script_operators.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using c10::IValue;

constexpr int kDeepestCall = 200;
constexpr int64_t kMostSteps = 20'000'000;

// A trace has a stack of "path(line): function", the innermost first. A script has its own text.
std::string source_of(const jit::Node& node) {
  const jit::SourceRange range =
      node.sourceRange().findSourceRangeThatGenerated().value_or(node.sourceRange());
  const auto position = range.file_line_col();
  if (!position) return "";
  const auto& [file, line, column] = *position;
  if (!file.empty() && !is_library_file(file)) return source_line(file, std::to_string(line));
  for (const auto piece : std::views::split(range.text().str(), '\n')) {
    const std::string_view frame(piece.begin(), piece.end());
    const size_t close = frame.find("): ");
    const size_t open = frame.rfind('(', close);
    if (close != frame.npos && open != frame.npos && !is_library_file(frame.substr(0, open)))
      return source_line(frame.substr(0, open), frame.substr(open + 1, close - open - 1));
  }
  return "";
}

// "__torch__.models.___torch_mangle_3.Block" is "models.Block".
std::string class_name(const c10::ClassType& type) {
  std::vector<std::string> atoms = type.name().value().atoms();
  std::erase_if(atoms, [](const std::string& atom) {
    return atom == "__torch__" || atom.starts_with("___torch_mangle_");
  });
  return fmt::format("{}", fmt::join(atoms, "."));
}

bool raises(jit::Block& block) {
  return std::ranges::any_of(block.nodes(),
                             [](jit::Node* x) { return x->kind() == prim::RaiseException; });
}

// Whether running it needlessly does no harm, as with the second operand of an `and`.
bool only_compares(jit::Block& block) {
  for (jit::Node* node : block.nodes()) {
    const c10::FunctionSchema* schema = node->maybeSchema();
    const bool is_plain = node->kind() == prim::Constant || node->kind() == prim::If ||
                          (schema != nullptr && !schema->is_mutable() && !node->hasSideEffects());
    const auto is_tensor = [](jit::Value* x) {
      return x->type()->kind() == c10::TypeKind::TensorType;
    };
    if (!is_plain || std::ranges::any_of(node->outputs(), is_tensor) ||
        !std::ranges::all_of(node->blocks(), [](jit::Block* x) { return only_compares(*x); }))
      return false;
  }
  return block.outputs().size() == 1 &&
         block.outputs()[0]->type()->kind() == c10::TypeKind::BoolType;
}

// `items[i] += x` ends by putting the same tensor back.
bool puts_back(const jit::Node& node, const jit::Stack& stack) {
  if (node.kind() != c10::aten::_set_item || !stack[0].isList()) return false;
  const c10::ArrayRef<IValue> items = stack[0].toListRef();
  const int64_t index = stack[1].toInt() + (stack[1].toInt() < 0 ? std::ssize(items) : 0);
  return index >= 0 && index < std::ssize(items) && items[index].isSameIdentity(stack[2]);
}

std::string storage_key(const at::Tensor& tensor) {
  return fmt::format("{}", fmt::ptr(tensor.storage().unsafeGetStorageImpl()));
}

}  // namespace

ScriptInterpreter::ScriptInterpreter(const jit::Module& module, Recorder& recorder,
                                     StoredTensors& stored, std::set<std::string> exemplified)
    : recorder_(recorder),
      stored_(stored),
      interception_(recorder, [this](const at::Tensor& tensor) { return import(tensor); }),
      exemplified_(std::move(exemplified)) {
  survey(module._ivalue(), "", Input::Role::Buffer);
}

void ScriptInterpreter::survey(const IValue& value, const std::string& path, Input::Role role) {
  if (!value.isPtrType()) return;
  const std::string prefix = path.empty() ? "" : path + ".";
  if (!attributes_.emplace(value.internalToPointer(), Attribute{path, role}).second) return;
  if (value.isObject()) {
    const c10::ivalue::Object& object = value.toObjectRef();
    const c10::ClassTypePtr type = object.type();
    if (type->is_module()) module_paths_[&object] = path;
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      survey(object.getSlot(slot), prefix + type->getAttributeName(slot),
             type->is_parameter(slot) ? Input::Role::Parameter : Input::Role::Buffer);
    }
  } else if (value.isList() || value.isTuple()) {
    const c10::ArrayRef<IValue> items =
        value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
    for (size_t i = 0; i < items.size(); ++i) survey(items[i], prefix + std::to_string(i), role);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict())
      survey(entry.value(), prefix + c10::str(entry.key()), role);
  }
}

Value* ScriptInterpreter::import(const at::Tensor& tensor) {
  const TensorType type = type_of(tensor);
  const auto attribute = attributes_.find(tensor.unsafeGetTensorImpl());
  const bool is_attribute = attribute != attributes_.end();
  if (!is_attribute && !constants_.contains(storage_key(tensor))) {
    auto& [kept, value] = temporaries_[tensor.unsafeGetTensorImpl()];
    if (value == nullptr) value = Interception(recorder_).to_value(tensor);
    kept = tensor;
    return value;
  }
  // A conjugate or a negative view shows other numbers than its storage holds.
  const bool is_lazy = tensor.is_conj() || tensor.is_neg();
  const at::Tensor plain = tensor.resolve_conj().resolve_neg();
  return stored_.value_of(
      {.label = is_attribute ? attribute->second.label : "",
       .role = is_attribute ? attribute->second.role : Input::Role::Buffer,
       .type = is_lazy ? type_of(plain) : type,
       .storage = storage_key(tensor) + (is_lazy ? " resolved" : ""),
       .bytes =
           [storage = plain.storage()] {
             return std::string_view(static_cast<const char*>(storage.data()), storage.nbytes());
           },
       .section = is_attribute ? StoredTensor::Section::Weights : StoredTensor::Section::Constants,
       .requires_grad = tensor.requires_grad()});
}

// The hooks of submodules need nothing here, since scripting writes their calls into the code.
IValue ScriptInterpreter::call_module(const jit::Module& module, Stack arguments) {
  const auto packed = [&](const jit::Function& hook) {
    return c10::ivalue::Tuple::createNamed(arguments, hook.getSchema().arguments().at(1).type());
  };
  for (jit::Function* hook : module.type()->getForwardPreHooks()) {
    const IValue result = call(*hook, {module._ivalue(), packed(*hook)});
    if (!result.isNone())
      arguments = result.isTuple() ? result.toTupleRef().elements().vec() : Stack{result};
  }
  Stack with_self = arguments;
  with_self.insert(with_self.begin(), module._ivalue());
  IValue output = call_method(module.get_method("forward").function(), with_self);
  for (jit::Function* hook : module.type()->getForwardHooks()) {
    IValue result = call(*hook, {module._ivalue(), packed(*hook), output});
    if (!result.isNone()) output = std::move(result);
  }
  return output;
}

IValue ScriptInterpreter::call_method(jit::Function& method, const Stack& arguments) {
  const c10::ivalue::Object* self = &arguments.at(0).toObjectRef();
  if (self == module_ || !module_paths_.contains(self)) return call(method, arguments);
  std::vector<Module>& modules = recorder_.graph().modules;
  const int outer = std::exchange(recorder_.origin.module, static_cast<int>(modules.size()));
  modules.push_back({module_paths_.at(self), class_name(*self->type()), outer});
  const void* const outer_module = std::exchange(module_, self);
  IValue result = call(method, arguments);
  module_ = outer_module;
  recorder_.origin.module = outer;
  return result;
}

IValue ScriptInterpreter::call(jit::Function& function, const Stack& arguments) {
  const std::string& name = function.qualname().qualifiedName();
  if (!function.isGraphFunction()) fail<UnsupportedError>("{} is a method of a C++ class", name);
  if (++depth_ > kDeepestCall) fail<UnsupportedError>("calls nest more than {} deep", kDeepestCall);
  const Origin outer = recorder_.origin;
  const bool was_in_pytorchs_code =
      std::exchange(is_in_pytorchs_code_, name.starts_with("__torch__.torch."));
  Frame frame;
  function.ensure_defined();
  const Stack results =
      run_block(*jit::toGraphFunction(function).graph()->block(), frame, arguments);
  is_in_pytorchs_code_ = was_in_pytorchs_code;
  recorder_.origin = outer;
  --depth_;
  return results.at(0);
}

jit::Stack ScriptInterpreter::run_block(jit::Block& block, Frame& frame, const Stack& inputs) {
  for (size_t i = 0; i < block.inputs().size(); ++i) frame[block.inputs()[i]] = inputs.at(i);
  for (jit::Node* node : block.nodes()) run_node(*node, frame);
  Stack results;
  for (const jit::Value* output : block.outputs()) results.push_back(frame.at(output));
  return results;
}

template <class Action>
void ScriptInterpreter::at_source(const Action& action) const {
  const std::string source = recorder_.origin.source;
  try {
    try {
      action();
    } catch (...) {
      rethrow_torch_error();
    }
  } catch (const Error& error) {
    if (source.empty()) throw;
    error.rethrow_in(source);
  }
}

void ScriptInterpreter::run_node(jit::Node& node, Frame& frame) {
  if (++steps_ > kMostSteps)
    fail<UnsupportedError>("the script does not end within {} steps", kMostSteps);
  // Inside PyTorch's own functions, the line of the user's call says more.
  if (node.kind() != prim::Constant) {
    if (std::string source = source_of(node); !source.empty())
      recorder_.origin.source = std::move(source);
  }
  Stack stack;
  for (const jit::Value* input : node.inputs()) stack.push_back(frame.at(input));
  const c10::Symbol kind = node.kind();
  if (kind == prim::If || kind == prim::Loop || kind == prim::CallMethod ||
      kind == prim::CallFunction || kind == prim::fork) {
    run_control_flow(node, frame, stack);
  } else {
    at_source([&] {
      if (!run_primitive(node, stack)) run_operator(node, stack);
    });
  }
  for (size_t i = 0; i < node.outputs().size(); ++i)
    frame[node.output(i)] = stack.at(stack.size() - node.outputs().size() + i);
}

void ScriptInterpreter::run_control_flow(jit::Node& node, Frame& frame, Stack& stack) {
  if (node.kind() == prim::If) return run_branch(node, frame, stack);
  if (node.kind() == prim::Loop) return run_loop(node, frame, stack);
  if (node.kind() == prim::fork) {  // It runs at once, and its result stands for the future.
    Frame inner;
    stack = run_block(*node.g(c10::attr::Subgraph)->block(), inner, stack);
  } else if (node.kind() == prim::CallMethod) {
    stack = {
        call_method(stack.at(0).toObjectRef().type()->getMethod(node.s(c10::attr::name)), stack)};
  } else {
    jit::Function& function = *node.input(0)->type()->expectRef<c10::FunctionType>().function();
    stack = {call(function, {stack.begin() + 1, stack.end()})};
  }
}

bool ScriptInterpreter::decide(const IValue& truth) {
  const Condition condition = std::get<Condition>(number_behind(truth).value());
  bool answer = false;
  at_source([&] {
    condition.visit([&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Symbol || exemplified_.contains(atom.name) ||
          recorder_.depends_on_data(condition))
        return;
      fail<UnsupportedError>(
          "the model branches on whether {}\n  help: fix {} with --shape; or give it an example, "
          "as in {}~{}, to compile for the sizes that take the same branch",
          condition, atom.name, atom.name, atom.example);
    });
    answer = recorder_.assume(condition,
                              fmt::format("the model branches at {}", recorder_.origin.source));
  });
  return answer;
}

void ScriptInterpreter::run_branch(jit::Node& node, Frame& frame, Stack& stack) {
  jit::Block& then = *node.blocks()[0];
  jit::Block& otherwise = *node.blocks()[1];
  if (stack[0].isSymBool()) {
    const Condition condition = std::get<Condition>(number_behind(stack[0]).value());
    if (only_compares(then) && only_compares(otherwise)) {
      const auto result = [&](jit::Block& block) {
        return std::get<Condition>(number_behind(run_block(block, frame, {}).at(0)).value());
      };
      stack = {
          stand_in(recorder_, (condition && result(then)) || (!condition && result(otherwise)))};
      return;
    }
    if (raises(then) != raises(otherwise)) {
      at_source([&] {
        recorder_.graph().require(
            raises(then) ? !condition : condition,
            fmt::format("the model checks its sizes at {}", recorder_.origin.source));
      });
      stack[0] = raises(otherwise);
    }
  }
  stack = run_block(decide(stack[0]) ? then : otherwise, frame, {});
}

void ScriptInterpreter::run_loop(jit::Node& node, Frame& frame, Stack& stack) {
  int64_t count = 0;
  at_source([&] { count = stack[0].toInt(); });
  // The body takes the iteration in the place of the condition that it gives.
  stack.erase(stack.begin());
  for (int64_t iteration = 0; iteration < count && decide(stack[0]); ++iteration) {
    if (++steps_ > kMostSteps)
      fail<UnsupportedError>("the script does not end within {} steps", kMostSteps);
    stack[0] = iteration;
    stack = run_block(*node.blocks()[0], frame, stack);
  }
}

// What TorchScript's own interpreter does without an operator.
bool ScriptInterpreter::run_primitive(jit::Node& node, Stack& stack) {
  const c10::Symbol kind = node.kind();
  const auto type = [&] { return node.output()->type(); };
  if (kind == prim::Constant) {
    stack = {type()->kind() == c10::TypeKind::FunctionType ? IValue()
                                                           : jit::toIValue(node.output()).value()};
    stack[0].visit([&](const IValue& part) {
      if (part.isTensor() && part.toTensor().has_storage())
        constants_.insert(storage_key(part.toTensor()));
      return false;
    });
    if (stack[0].isList()) stack[0] = stack[0].toList().copy();
    if (stack[0].isGenericDict()) stack[0] = stack[0].toGenericDict().copy();
    if (stack[0].isDevice()) stack[0] = c10::Device(c10::kCPU);
  } else if (kind == prim::GetAttr) {
    stack = {stack[0].toObjectRef().getAttr(node.s(c10::attr::name))};
  } else if (kind == prim::SetAttr) {
    const std::string& name = node.s(c10::attr::name);
    if (attributes_.contains(stack[0].internalToPointer()) &&
        !stack[0].toObjectRef().getAttr(name).isSameIdentity(stack[1]))
      fail<UnsupportedError>(
          "the model assigns to its attribute '{}'\n  help: update a buffer in place", name);
    stack[0].toObject()->setAttr(name, stack[1]);
  } else if (kind == prim::Enter || kind == prim::Exit) {
    if (class_name(*stack[0].toObjectRef().type()) != "torch.autograd.grad_mode.no_grad")
      fail<UnsupportedError>("a `with` other than torch.no_grad() is not supported");
    no_grad_depth_ += kind == prim::Enter ? 1 : -1;
    recorder_.is_grad_enabled = no_grad_depth_ == 0;
    stack = {IValue()};
  } else if (kind == prim::tolist || kind == c10::Symbol::aten("_tensor_to_list")) {
    stack = {list_in_script(recorder_, interception_.to_value(stack[0].toTensor()), type())};
  } else if (kind == prim::RaiseException) {
    fail("the model raises an exception for these inputs: {}", stack[0].toStringRef());
  } else if (kind == prim::Uninitialized || kind == prim::Print || kind == c10::aten::warn) {
    stack = {IValue()};
  } else {
    return kind == prim::unchecked_cast || kind == c10::aten::wait ||
           ask_about_gradients(node, stack) || run_container_node(node, stack);
  }
  return true;
}

// PyTorch's own modules ask only to choose a fused path, which would hide their ops.
bool ScriptInterpreter::ask_about_gradients(jit::Node& node, Stack& stack) const {
  const bool is_about_mode = node.kind() == c10::Symbol::aten("is_grad_enabled");
  if (!is_about_mode && node.kind() != prim::requires_grad) return false;
  if (is_about_mode && (is_in_pytorchs_code_ || no_grad_depth_ > 0)) {
    stack = {is_in_pytorchs_code_};
  } else if (!is_about_mode &&
             (is_in_pytorchs_code_ || value_behind(stack[0].toTensor()) == nullptr)) {
    stack = {stack[0].toTensor().requires_grad()};
  } else {
    fail<UnsupportedError>(
        "the model asks for {}, which depends on its caller\n  help: trace or export the model, "
        "which settles the answer",
        node.kind().toUnqualString());
  }
  return true;
}

// A trace stores the Python number in `x * 0.5` as a tensor, which would promote otherwise.
void ScriptInterpreter::record_restoring_numbers(jit::Node& node, Stack& stack) {
  std::string name = node.kind().toUnqualString();
  if (name.ends_with('_')) name.pop_back();
  if (!is_among(name, "add sub mul div floor_divide") || stack.size() < 2 ||
      node.schema().arguments()[1].name() != "other" || !stack[0].isTensor() ||
      !stack[1].isTensor())
    return interception_.record(node.schema(), stack);
  const auto number_of = [&](const at::Tensor& tensor) {
    Value* value = value_behind(tensor);
    return value != nullptr ? recorder_.plain_number_in(value) : std::nullopt;
  };
  const at::Tensor self = stack[0].toTensor();
  const at::Tensor other = stack[1].toTensor();
  const bool is_double = other.scalar_type() == c10::kDouble;
  std::optional<IValue> number;
  if (python_floats_.contains(value_behind(other)) && number_of(other)) {
    number = stand_in(recorder_, number_of(other).value());
  } else if (node.input(1)->node()->kind() == prim::Constant && other.dim() == 0 &&
             (is_double || other.scalar_type() == c10::kLong) &&
             !stored_.is_state(storage_key(other))) {
    number = other.item();
  }
  // Python and the file both compute `size * 0.7` in float64, so that stays a tensor for now.
  const bool gives_python_float = python_floats_.contains(value_behind(self)) ||
                                  (number && is_double && self.scalar_type() == c10::kLong);
  const bool is_on_sizes = gives_python_float && number_of(self) && (number || number_of(other));
  if (number && !is_on_sizes) stack[1] = *number;
  interception_.record(node.schema(), stack);
  if (is_on_sizes) python_floats_.insert(value_behind(stack.back().toTensor()));
}

void ScriptInterpreter::run_operator(jit::Node& node, Stack& stack) {
  if (compute_in_script(recorder_, interception_, node.kind().toQualString(), stack)) return;
  const jit::Operator* op = node.maybeOperator();
  if (op == nullptr) fail<UnsupportedError>("{} is not supported", node.kind().toQualString());
  if (op->isC10Op()) return record_restoring_numbers(node, stack);
  refuse_unknown_operator(node.kind().toQualString(),
                          std::ranges::any_of(stack, [](const IValue& x) { return x.isTensor(); }));
  const bool changes_state = node.schema().is_mutable() &&
                             (stack[0].isList() || stack[0].isGenericDict()) &&
                             attributes_.contains(stack[0].internalToPointer());
  if (changes_state && !puts_back(node, stack)) {
    fail<UnsupportedError>("the model changes its attribute '{}'",
                           attributes_.at(stack[0].internalToPointer()).label);
  }
  if (node.kind() == c10::aten::tensor || node.kind() == c10::aten::as_tensor) {
    if (!stack[0].isTensor())
      return make_tensor_in_script(recorder_, stack, [&] { node.getOperation()(stack); });
  }
  interception_.divert([&] { node.getOperation()(stack); });
}

}  // namespace graphopt::readers
