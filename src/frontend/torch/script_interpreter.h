// Runs TorchScript on stand-ins. Calls, branches, loops and containers happen now, and only the ops
// on tensors are left for the graph.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <set>
#include <unordered_map>

#include "frontend/torch/interception.h"
#include "frontend/torch/stored_tensors.h"

namespace graphopt::readers {

class ScriptInterpreter {
 public:
  // Branches are taken as the examples of `exemplified` say, and on other symbols are refused.
  ScriptInterpreter(const torch::jit::Module& module, Recorder& recorder, StoredTensors& stored,
                    std::set<std::string> exemplified);

  // As Python calls a module: its pre-hooks, its forward and its hooks.
  c10::IValue call_module(const torch::jit::Module& module, torch::jit::Stack arguments);
  [[nodiscard]] const Interception& interception() const { return interception_; }

 private:
  using Frame = std::unordered_map<const torch::jit::Value*, c10::IValue>;
  using Stack = torch::jit::Stack;

  struct Attribute {
    std::string label;
    Input::Role role;
  };

  void survey(const c10::IValue& value, const std::string& path, Input::Role role);
  Value* import(const at::Tensor& tensor);

  c10::IValue call_method(torch::jit::Function& method, const Stack& arguments);
  c10::IValue call(torch::jit::Function& function, const Stack& arguments);
  Stack run_block(torch::jit::Block& block, Frame& frame, const Stack& inputs);
  void run_node(torch::jit::Node& node, Frame& frame);
  void run_control_flow(torch::jit::Node& node, Frame& frame, Stack& stack);
  void run_branch(torch::jit::Node& node, Frame& frame, Stack& stack);
  void run_loop(torch::jit::Node& node, Frame& frame, Stack& stack);
  bool run_primitive(torch::jit::Node& node, Stack& stack);
  void run_operator(torch::jit::Node& node, Stack& stack);
  bool ask_about_gradients(torch::jit::Node& node, Stack& stack) const;
  void record_restoring_numbers(torch::jit::Node& node, Stack& stack);
  bool decide(const c10::IValue& truth);
  template <class Action>
  void at_source(const Action& action) const;

  Recorder& recorder_;
  StoredTensors& stored_;
  Interception interception_;
  std::set<std::string> exemplified_;
  std::unordered_map<const void*, std::string> module_paths_;
  std::unordered_map<const void*, Attribute> attributes_;  // tensors and containers
  std::set<std::string> constants_;                        // the storages of the code's tensors
  // The real tensors that operators have made. Holding each keeps its address from being reused.
  std::unordered_map<const void*, std::pair<at::Tensor, Value*>> temporaries_;
  std::set<const Value*> python_floats_;  // 0-dim tensors that were floats before tracing
  bool is_in_pytorchs_code_ = false;
  int no_grad_depth_ = 0;
  const void* module_ = nullptr;
  int depth_ = 0;
  int64_t steps_ = 0;
};

}  // namespace graphopt::readers
