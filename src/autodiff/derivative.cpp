#include "autodiff/derivative.h"

#include <algorithm>

#include "autodiff/backward.h"
#include "autodiff/formulas.h"
#include "bridge/bridge.h"
#include "ir/inlining.h"
#include "ir/writes.h"
#include "libtorch/installation.h"
#include "libtorch/parts.h"
#include "support/format.h"

namespace graphopt::autodiff {
namespace {

#define GRAPHOPT_READERS(function) \
  reinterpret_cast<decltype(&(function))>(libtorch::readers_function(#function))

// Only a plugin can have registered a custom op in this process, and it has then loaded libtorch.
bool has_autograd_kernel(const Op& op) {
  if (!libtorch::is_loaded()) return false;
  const auto ask = reinterpret_cast<decltype(&graphopt_torch_differentiates)>(
      libtorch::bridge_function("graphopt_torch_differentiates"));
  return ask(op.name().c_str()) != 0;
}

std::unique_ptr<Graph> empty_graph_like(const Graph& graph) {
  auto empty = std::make_unique<Graph>(graph.shared_ops());
  empty->symbols = graph.symbols;
  empty->default_dtype = graph.default_dtype;
  return empty;
}

std::vector<Value*> derive_by_libtorch(Builder& builder, const Derivation& derivation) {
  const Node& node = derivation.node;
  const std::vector<Value*> operands = node.operands();
  const std::unique_ptr<Graph> recorded = empty_graph_like(builder.graph());
  if (GRAPHOPT_READERS(graphopt_record_pieces)(node, *recorded)) {
    add_backward(*recorded, derivation.is_wanted);
    return inline_backward(builder, *recorded, derivation);
  }
  std::vector<size_t> owners;
  GRAPHOPT_READERS(graphopt_record_derivative)(derivation, *recorded, owners);
  if (recorded->symbols.size() > builder.graph().symbols.size())
    fail<UnsupportedError>("a size in its derivative depends on the values in a tensor");
  Inliner inliner(*recorded, builder);
  auto input = recorded->inputs().begin();
  for (const std::vector<Value*>* values : {&operands, &node.results(), &derivation.tangents}) {
    for (Value* value : *values) {
      if (value != nullptr) inliner.bind((input++)->value, value);
    }
  }
  std::vector<Value*> outputs;
  std::ranges::transform(recorded->exits(), std::back_inserter(outputs), &Exit::value);
  std::vector<Value*> gradients(operands.size());
  for (size_t i = 0; Value* gradient : inliner.build(outputs)) gradients[owners[i++]] = gradient;
  return gradients;
}

// It runs the branch again, and gives the gradients that are wanted.
Subgraph derive_branch(const Graph& branch, const std::vector<bool>& is_wanted,
                       const std::vector<Value*>& tangents) {
  const std::unique_ptr<Graph> pair = branch.clone();
  add_backward(*pair, is_wanted);
  std::unique_ptr<Graph> derivative = empty_graph_like(branch);
  std::vector<Value*> inputs;
  for (const Input& input : branch.inputs())
    inputs.push_back(derivative->add_input(input.value->name(), input.value->type(), input));
  std::vector<Value*> own_tangents;
  for (const Value* tangent : tangents) {
    own_tangents.push_back(
        tangent == nullptr
            ? nullptr
            : derivative->add_input("tangent",
                                    contiguous_type(tangent->type().dtype, tangent->type().sizes)));
  }
  Builder builder(*derivative, Phase::Forward);
  const std::vector<Value*> gradients = inline_backward(builder, *pair, inputs, own_tangents);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_wanted[i]) continue;
    derivative->add_exit(
        {.value = gradients[i] != nullptr ? gradients[i] : zeros_of(builder, inputs[i]->type())});
  }
  return derivative;
}

std::vector<Value*> derive_cond(Builder& builder, const Derivation& derivation) {
  const Call call = derivation.node.call();
  const std::vector<bool> is_wanted(derivation.is_wanted.begin() + 1, derivation.is_wanted.end());
  const auto derived = [&](const char* name) {
    return derive_branch(*call.arg(name).as<Subgraph>(), is_wanted, derivation.tangents);
  };
  Arg::List operands = call.arg("operands").as<Arg::List>();
  std::ranges::copy_if(derivation.tangents, std::back_inserter(operands), std::identity());
  const Node* backward = builder.add(
      call.op(), {call.arg("pred"), derived("true_graph"), derived("false_graph"), operands});
  std::vector<Value*> gradients = {nullptr};
  for (size_t next = 0; const bool has_one : is_wanted)
    gradients.push_back(has_one ? backward->result(next++) : nullptr);
  return gradients;
}

std::vector<Value*> derive_by_op(Builder& builder, const Derivation& derivation) {
  const Op& op = derivation.node.op();
  if (derivation.node.origin.tracking == Tracking::Custom) {
    fail<UnsupportedError>(
        "its gradient is not its op's, as in an autograd.Function or a write under no_grad or "
        "through detach\n  help: capture the model with graphopt.export, with gradients enabled");
  }
  if (op.family() == "aten.mkldnn_rnn_layer") {
    fail<UnsupportedError>(
        "its backward needs a workspace that only a forward for training keeps\n  help: capture "
        "the model with graphopt.export, with gradients enabled");
  }
  if (op.derive) return op.derive(builder, derivation);
  if (op.name() == "higher_order.cond.default") return derive_cond(builder, derivation);
  if (is_opaque(op) || writes_arguments(op)) {
    fail<UnsupportedError>(
        "the derivative of {} is not known{}", short_op_name(op),
        op.lower || op.decompose || op.is_torch_builtin()
            ? ""
            : "\n  help: give its 'op' block a 'backward', or register one with torch.library");
  }
  in_context([&] { return fmt::format("libtorch has the derivative of {}", short_op_name(op)); },
             libtorch::require);
  return derive_by_libtorch(builder, derivation);
}

}  // namespace

bool is_differentiable(DType dtype) { return is_float(dtype) || dtype >= DType::C32; }

bool passes_gradient(const Node& node) {
  const Traits& traits = node.op().traits;
  return !traits.detaches && !traits.factory && node.origin.tracking != Tracking::Off;
}

bool is_opaque(const Op& op) {
  if (op.derive || op.name_space() == "aten" || op.name() == "higher_order.cond.default")
    return false;
  return !has_autograd_kernel(op);
}

std::vector<Value*> derive(Builder& builder, const Derivation& derivation) {
  const std::vector<Value*> operands = derivation.node.operands();
  std::vector<Value*> gradients = derive_by_op(builder, derivation);
  if (gradients.size() != operands.size())
    fail("its derivative gives {} gradients for {} operands", gradients.size(), operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!derivation.is_wanted[i]) gradients[i] = nullptr;
    if (gradients[i] == nullptr) continue;
    const TensorType& type = operands[i]->type();
    if (!std::ranges::equal(gradients[i]->type().sizes, type.sizes, {}, &Sym::example,
                            &Sym::example))
      fail("{} is {}, but its gradient is {}", operands[i]->name(), type, gradients[i]->type());
    gradients[i] = cast_like(builder, gradients[i], type);
  }
  return gradients;
}

Value* cast_like(Builder& builder, Value* gradient, const TensorType& type) {
  Keywords changes;
  if (gradient->type().dtype != type.dtype) changes.emplace_back("dtype", type.dtype);
  if (gradient->type().device != type.device)
    changes.emplace_back("device", Tag{Tag::Kind::Device, type.device});
  return changes.empty() ? gradient : builder.call("aten._to_copy", {gradient}, changes);
}

Value* zeros_of(Builder& builder, const TensorType& type) {
  return builder.call("aten.zeros", {type.sizes},
                      {{"dtype", type.dtype}, {"device", Tag{Tag::Kind::Device, type.device}}});
}

}  // namespace graphopt::autodiff
