#include <algorithm>
#include <set>

#include "graphopt/builder.h"
#include "ir/writes.h"
#include "support/format.h"

namespace graphopt {
namespace {

std::string print_types(const Types& types) {
  std::vector<std::string> parts;
  for (const auto& type : types) parts.push_back(type ? to_string(*type) : "None");
  return fmt::format("{}", fmt::join(parts, ", "));
}

class Verifier {
 public:
  explicit Verifier(Graph& graph) : graph_(graph), is_defined_(graph.value_count()) {}

  void run() {
    for (const Node* node : graph_.nodes()) {
      in_context([&] { return describe(*node); }, [&] { check_node(*node); });
    }
    for (const Exit& exit : graph_.exits()) check_exit(exit);
    check_tangents();
  }

 private:
  void check_use(const Value& value, Phase phase) const {
    if (value.producer() != nullptr && !is_defined_[value.id()]) {
      fail("'{}' is used before it is defined", value.name());
    }
    if (phase == Phase::Forward && value.phase() == Phase::Backward) {
      fail("forward uses '{}', which only backward has", value.name());
    }
    if (phase == Phase::Backward && !graph_.has_backward) fail("the graph has no backward");
  }

  void check_node(const Node& node) {
    for (const Value* operand : node.operands()) check_use(*operand, node.phase);
    if (!node.has_recorded_types) {
      const Types inferred = infer(node.call());
      if (inferred != node.result_types()) {
        fail("its type is {}, but its arguments give {}", print_types(node.result_types()),
             print_types(inferred));
      }
    }
    const std::vector<Value*> written = written_operands(node.call());
    for (size_t i = 0; i < written.size(); ++i) {
      const Value* value = i < node.results().size() ? node.results().rbegin()[i] : nullptr;
      if (value == nullptr || !same_example_shape(value->type(), written.rbegin()[i]->type())) {
        fail("its results must end with the new value of each tensor that it writes to");
      }
    }
    for (const Value* result : node.results()) {
      if (result != nullptr) is_defined_[result->id()] = true;
    }
  }

  void check_exit(const Exit& exit) {
    check_use(*exit.value, exit.phase);
    if (exit.kind == Exit::Kind::Output) return;
    const Input& input = graph_.inputs().at(exit.input);
    const char* what = exit.kind == Exit::Kind::Gradient ? "gradient" : "new value";
    if (exit.kind == Exit::Kind::Gradient && !has_gradient_.insert(exit.input).second)
      fail("input '{}' has more than one gradient", input.label);
    if (!same_example_shape(exit.value->type(), input.value->type())) {
      fail("input '{}' is {}, but its {} '{}' is {}", input.label, input.value->type(), what,
           exit.value->name(), exit.value->type());
    }
  }

  void check_tangents() const {
    const std::vector<Exit> outputs = graph_.exits(Exit::Kind::Output);
    for (const auto& [value, output] : graph_.tangents()) {
      if (output < 0 || std::cmp_greater_equal(output, outputs.size())) {
        fail("tangent '{}' belongs to output {}, but forward has {} outputs", value->name(), output,
             outputs.size());
      }
      const TensorType& type = outputs[output].value->type();
      if (!same_example_shape(type, value->type())) {
        fail("forward's output {} is {}, but backward takes its tangent '{}' as {}", output, type,
             value->name(), value->type());
      }
    }
  }

  Graph& graph_;
  std::vector<bool> is_defined_;
  std::set<int> has_gradient_;
};

}  // namespace

void verify(Graph& graph) { Verifier(graph).run(); }

}  // namespace graphopt
