// Records the derivative that libtorch's autograd has for a call. The op's autograd kernel runs on
// tensors without data, and the ops that its grad_fn then calls become a graph.
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "autodiff/formulas.h"
#include "bridge/torch_version.h"
#include "frontend/torch/composites.h"
#include "frontend/torch/interception.h"
#include "frontend/torch/stacks.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

// It comes after autograd, and nothing in libtorch uses it.
constexpr c10::DispatchKey kBelowAutograd = c10::DispatchKey::CustomRNGKeyId;

// What the call that is being differentiated returns. It is taken when the call gets there.
thread_local std::optional<torch::jit::Stack> prepared_results;

void return_prepared_results(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  std::ranges::move(std::exchange(prepared_results, {}).value(), std::back_inserter(*stack));
}

// A fallback for the key would not do, since an op's composite kernel takes precedence over that.
void stop_below_autograd(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto& registered = *new std::map<std::string, c10::RegistrationHandleRAII>;
  const std::scoped_lock lock(mutex);
  const std::string name = c10::toString(op.operator_name());
  if (registered.contains(name)) return;
  registered.emplace(
      name, c10::Dispatcher::singleton().registerImpl(
                op.operator_name(), kBelowAutograd,
                c10::KernelFunction::makeFromBoxedFunction<return_prepared_results>(), std::nullopt,
                nullptr, "graphopt"));
}

std::string device_of_call(const Node& node) {
  for (const std::vector<Value*>& values : {node.results(), node.operands()}) {
    for (const Value* value : values) {
      if (value != nullptr && value->type().device != "cpu") return value->type().device;
    }
  }
  return "cpu";
}

// The node's arguments, with an input of `graph` for each operand.
std::vector<Arg> arguments_in(Graph& graph, const Node& node) {
  std::vector<Arg> args;
  for (const Arg& arg : node.args()) {
    args.push_back(arg.map_values(
        [&](const Value* operand) { return graph.add_input(operand->name(), operand->type()); }));
  }
  return args;
}

class DerivativeRecorder {
 public:
  DerivativeRecorder(const Derivation& derivation, Graph& graph)
      : derivation_(derivation),
        op_(derivation.node.op()),
        graph_(graph),
        recorder_(graph, {}),
        interception_(recorder_),
        args_(arguments_in(graph, derivation.node)),
        results_(inputs_like(derivation.node.results())),
        tangents_(inputs_like(derivation.tangents)) {
    recorder_.derivative_device = device_of_call(derivation.node);
  }

  std::vector<size_t> run() {
    const std::vector<at::Tensor> results = call_autograd_kernel();
    const c10::AutoGradMode in_backward(false);
    std::vector<size_t> operands;
    for (const auto& [operand, gradient] : call_grad_fn(results)) {
      recorder_.add_output(interception_.to_value(gradient));
      operands.push_back(operand);
    }
    recorder_.finish();
    return operands;
  }

 private:
  std::vector<Value*> inputs_like(std::vector<Value*> values) {
    for (Value*& value : values) {
      if (value != nullptr) value = graph_.add_input(value->name(), value->type());
    }
    return values;
  }

  std::vector<at::Tensor> call_autograd_kernel() {
    const c10::OperatorHandle handle = find_op(op_.name()).value();
    stop_below_autograd(handle);
    const c10::AutoGradMode with_gradients(true);
    torch::jit::Stack stack = stack_of(recorder_, handle.schema(), args_, [&](Value* value) {
      at::Tensor tensor = stand_in(recorder_, value);
      if (value->kind() == Value::Kind::Input && derivation_.is_wanted[value->index()])
        leaves_[value->index()] = tensor.set_requires_grad(true);
      return tensor;
    });
    prepared_results = results_as_stack(handle.schema());
    interception_.divert([&] {
      handle.redispatchBoxed(c10::DispatchKeySet({c10::DispatchKey::AutogradCPU, kBelowAutograd}),
                             &stack);
    });
    if (std::exchange(prepared_results, {}) && !adopt_repeated_call())
      fail<UnsupportedError>("libtorch has no formula for {} itself", short_op_name(op_));
    return flattened(stack);
  }

  torch::jit::Stack results_as_stack(const c10::FunctionSchema& schema) {
    const Results results(results_.begin(), results_.end());
    torch::jit::Stack stack;
    for (size_t i = 0; const Arg& result : nested_as_returns(schema, results)) {
      stack.push_back(from_arg(recorder_, result, schema.returns()[i++].real_type(),
                               [&](Value* value) { return stand_in(recorder_, value); }));
    }
    return stack;
  }

  // A custom op's autograd kernel calls the op anew, rather than passing the call on.
  bool adopt_repeated_call() {
    for (Node* node : graph_.nodes()) {
      if (&node->op() == &op_ && node->args() == args_) repeated_ = node;
    }
    return repeated_ != nullptr;
  }

  std::map<size_t, at::Tensor> call_grad_fn(const std::vector<at::Tensor>& results) {
    torch::autograd::Node* function = nullptr;
    torch::autograd::variable_list incoming;
    for (size_t i = 0; i < results.size(); ++i) {
      if (tangents_.at(i) == nullptr || !results[i].grad_fn()) continue;
      if (function != nullptr && function != results[i].grad_fn().get()) refuse_chain();
      function = results[i].grad_fn().get();
      incoming.resize(function->num_inputs());
      incoming[results[i].output_nr()] = stand_in(recorder_, tangents_[i]);
    }
    std::map<size_t, at::Tensor> gradients;
    if (function == nullptr) return gradients;
    interception_.divert([&] {
      const torch::autograd::variable_list outgoing = (*function)(std::move(incoming));
      for (size_t edge = 0; edge < outgoing.size(); ++edge) {
        if (!outgoing[edge].defined() || !function->next_edge(edge).is_valid()) continue;
        const size_t operand = leaf_at(function->next_edge(edge));
        // Formulas leave it to the engine to undo broadcasting.
        at::Tensor part = at::sum_to(outgoing[edge], leaves_[operand].sym_sizes());
        if (gradients.contains(operand)) part = gradients[operand].add(part);
        gradients[operand] = std::move(part);
      }
    });
    read_results_instead_of_repeating();
    return gradients;
  }

  [[nodiscard]] size_t leaf_at(const torch::autograd::Edge& edge) const {
    for (const auto& [operand, leaf] : leaves_) {
      if (torch::autograd::impl::gradient_edge(leaf).function == edge.function) return operand;
    }
    refuse_chain();
  }

  [[noreturn]] void refuse_chain() const {
    fail<UnsupportedError>("autograd differentiates {} in several steps", short_op_name(op_));
  }

  void read_results_instead_of_repeating() {
    if (repeated_ == nullptr) return;
    for (Value* result : repeated_->results()) {
      if (result != nullptr) graph_.replace_uses(result, results_[result->index()]);
    }
  }

  const Derivation& derivation_;
  const Op& op_;
  Graph& graph_;
  Recorder recorder_;
  Interception interception_;
  std::vector<Arg> args_;
  std::vector<Value*> results_;
  std::vector<Value*> tangents_;
  std::map<size_t, at::Tensor> leaves_;  // the operands that need a gradient
  Node* repeated_ = nullptr;
};

// Whatever libtorch objects to, the graph is valid, and only its derivative is beyond reach.
template <class Action>
auto refusing_on_failure(const Action& action) try {
  try {
    bridge::check_torch_version();
    return action();
  } catch (...) {
    rethrow_torch_error();
  }
} catch (const InputError& error) {
  fail<UnsupportedError>("{}", error.what());
}

}  // namespace
}  // namespace graphopt::readers

bool graphopt_record_pieces(const graphopt::Node& node, graphopt::Graph& graph) {
  using namespace graphopt;
  return readers::refusing_on_failure([&] {
    if (!readers::is_composite(node.op())) return false;
    readers::Recorder recorder(graph, {});
    const std::vector<Arg> args = readers::arguments_in(graph, node);
    for (const Arg& result : readers::expand_composite(recorder, node.op(), args)) {
      if (!result.is_none()) recorder.add_output(result.as<Value*>());
    }
    recorder.finish();
    return true;
  });
}

void graphopt_record_derivative(const graphopt::Derivation& derivation, graphopt::Graph& graph,
                                std::vector<size_t>& operands) {
  using namespace graphopt::readers;
  operands = refusing_on_failure([&] { return DerivativeRecorder(derivation, graph).run(); });
}
