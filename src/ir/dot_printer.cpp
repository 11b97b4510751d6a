#include <map>

#include "graphopt/text.h"
#include "ir/value_names.h"
#include "support/format.h"

namespace graphopt {
namespace {

std::string label(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    letter == '\n' ? quoted += "\\n" : quoted += letter;
  }
  return quoted + '"';
}

class DotPrinter {
 public:
  explicit DotPrinter(const Graph& graph) : graph_(graph), names_(unique_value_names(graph)) {
    for (const Node* node : graph.nodes()) {
      numbers_.emplace(node, numbers_.size());
      members_[{node->phase, node->origin.module}].push_back(node);
    }
  }

  [[nodiscard]] std::string run() const {
    std::string text = "digraph {\nnode [shape=box, fontname=monospace];\n";
    for (const Input& input : graph_.inputs()) text += port(*input.value, input.label);
    for (const auto& [value, output] : graph_.tangents()) text += port(*value, names_[value->id()]);
    for (const auto& [value, bytes] : graph_.constants()) {
      if (value->is_used()) text += port(*value, names_[value->id()]);
    }
    for (const Phase phase : {Phase::Forward, Phase::Backward}) text += cluster(phase, -1);
    for (const Node* node : graph_.nodes()) {
      for (const Value* operand : node->operands()) {
        const bool is_saved = operand->producer() != nullptr && operand->phase() != node->phase;
        text += fmt::format("{} -> n{}{};\n", id(*operand), numbers_.at(node),
                            is_saved ? " [style=dashed, color=red]" : "");
      }
    }
    for (size_t i = 0; const Exit& exit : graph_.exits()) {
      const std::string what =
          exit.kind == Exit::Kind::Output
              ? "output"
              : fmt::format("{} {}", exit.kind == Exit::Kind::Gradient ? "gradient of" : "new",
                            graph_.inputs()[exit.input].label);
      text += fmt::format("e{0} [shape=oval, label={1}];\n{2} -> e{0};\n", i++, label(what),
                          id(*exit.value));
    }
    return text + "}\n";
  }

 private:
  [[nodiscard]] std::string id(const Value& value) const {
    return value.producer() != nullptr ? fmt::format("n{}", numbers_.at(value.producer()))
                                       : fmt::format("v{}", value.id());
  }

  [[nodiscard]] std::string port(const Value& value, const std::string& name) const {
    return fmt::format("{} [shape=oval, label={}];\n", id(value),
                       label(fmt::format("{}\n{}", name, value.type())));
  }

  [[nodiscard]] std::string cluster(Phase phase, int module) const {
    std::string body;
    if (members_.contains({phase, module})) {
      for (const Node* node : members_.at({phase, module})) {
        std::string lines = short_op_name(node->op());
        for (const Value* result : node->results()) {
          if (result != nullptr)
            lines += fmt::format("\n{}: {}", names_[result->id()], result->type());
        }
        body += fmt::format("n{} [label={}];\n", numbers_.at(node), label(lines));
      }
    }
    for (int inner = module + 1; inner < std::ssize(graph_.modules); ++inner) {
      if (graph_.modules[inner].parent == module) body += cluster(phase, inner);
    }
    if (body.empty()) return "";
    return fmt::format("subgraph cluster_{}_{} {{\nlabel={};\n{}}}\n", phase, module + 1,
                       label(module < 0 ? to_string(phase) : graph_.modules[module].path), body);
  }

  const Graph& graph_;
  std::vector<std::string> names_;
  std::map<const Node*, size_t> numbers_;
  std::map<std::pair<Phase, int>, std::vector<const Node*>> members_;
};

}  // namespace

std::string to_dot(const Graph& graph) { return DotPrinter(graph).run(); }

}  // namespace graphopt
