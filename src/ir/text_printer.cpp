#include <set>

#include "graphopt/text.h"
#include "ir/interval.h"
#include "ir/module_calls.h"
#include "ir/node_text.h"
#include "ir/value_names.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace {

std::string declaration_of(const Op& op) {
  if (!op.tags) return fmt::format("op {}", quote(op.schema.text));
  std::vector<std::string> tags;
  for (const std::string& tag : *op.tags) tags.push_back(quote(tag));
  return fmt::format("op {} tags [{}]", quote(op.schema.text), fmt::join(tags, ", "));
}

class Printer {
 public:
  Printer(const Graph& graph, TextOptions options)
      : graph_(graph), options_(options), names_(unique_value_names(graph)) {}

  std::string run() {
    print_declarations();
    for (const Input& input : graph_.inputs()) print_input(input);
    for (const auto& [value, bytes] : graph_.constants()) {
      if (!value->is_used()) continue;
      line("constant {}: {} = \"{}\"", name(*value), value->type(), encode_base64(*bytes));
    }
    print_phase(Phase::Forward);
    print_module_arguments();
    if (graph_.has_backward) print_phase(Phase::Backward);
    return std::move(text_);
  }

 private:
  template <class... Args>
  void put(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to(std::back_inserter(text_), format, std::forward<Args>(args)...);
  }
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    put(format, std::forward<Args>(args)...);
    text_ += '\n';
  }

  [[nodiscard]] std::string name(const Value& value) const { return "%" + names_[value.id()]; }
  [[nodiscard]] std::string input_name(int input) const {
    return name(*graph_.inputs()[input].value);
  }

  void print_declarations() {
    for (const Sym& symbol : graph_.symbols) {
      const Atom& atom = *symbol.atom();
      put("symbol {} = {}", atom.name, atom.example);
      if (!is_infinite(atom.bounds.min)) put(" min {}", atom.bounds.min);
      if (!is_infinite(atom.bounds.max)) put(" max {}", atom.bounds.max);
      line("");
    }
    for (const auto& [condition, reason] : graph_.guards()) {
      line("guard {} because {}", condition, quote(reason));
    }
    std::set<std::string> declarations;
    for (const Node* node : graph_.nodes()) {
      if (graph_.ops().own().contains(node->op().name()))
        declarations.insert(declaration_of(node->op()));
    }
    for (const std::string& declaration : declarations) line("{}", declaration);
    for (const std::string& op : graph_.keep) line("keep {}", quote(op));
    if (graph_.default_dtype != DType::F32) line("default_dtype {}", graph_.default_dtype);
    if (!graph_.weights_id.empty()) line("weights {}", quote(graph_.weights_id));
    if (!options_.origins) return;
    if (!graph_.opset.empty()) line("opset {}", quote(graph_.opset));
    if (!graph_.metadata.empty()) line("metadata {}", quote(graph_.metadata));
    for (size_t i = 0; i < graph_.modules.size(); ++i) {
      const Module& module = graph_.modules[i];
      put("module {} {} {}", i, quote(module.path), quote(module.class_name));
      if (module.parent >= 0) put(" in {}", module.parent);
      put("{}{}", module.has_hooks ? " hooks" : "", module.is_partial ? " partial" : "");
      line("{}", module.attributes.empty() ? "" : " attributes " + named_values(module.attributes));
    }
  }

  [[nodiscard]] std::string named_values(const Keywords& values) const {
    std::vector<std::string> entries;
    for (const auto& [key, arg] : values) {
      entries.push_back(quote(key) + "=" +
                        to_string(arg, [&](const Value& value) { return name(value); }));
    }
    return fmt::format("({})", fmt::join(entries, ", "));
  }

  void print_module_arguments() {
    if (!options_.origins) return;
    for (size_t i = 0; const Module& module : modules_in_forward(graph_)) {
      if (module.arguments) line("  arguments {} {}", i, named_values(*module.arguments));
      ++i;
    }
  }

  void print_input(const Input& input) {
    put("{} {}: ", input.role, name(*input.value));
    put("{}",
        input.integer ? fmt::format("int({})", *input.integer) : to_string(input.value->type()));
    if (input.label != names_[input.value->id()]) put(" label {}", quote(input.label));
    if (input.aliases >= 0) put(" aliases {}", input_name(input.aliases));
    line("");
  }

  void print_phase(Phase phase) {
    line("{}:", phase);
    if (phase == Phase::Backward) {
      for (const auto& [value, output] : graph_.tangents()) {
        line("  tangent {}: {} of {}", name(*value), value->type(), output);
      }
    }
    for (const Node* node : graph_.nodes()) {
      if (node->phase == phase) print_node(*node);
    }
    for (const Exit& exit : graph_.exits()) {
      if (exit.phase != phase) continue;
      if (exit.kind == Exit::Kind::Output) {
        line("  output {}{}", name(*exit.value),
             exit.input < 0 ? "" : " aliases " + input_name(exit.input));
      } else {
        line("  {} {} = {}", exit.kind == Exit::Kind::Gradient ? "gradient" : "mutate",
             input_name(exit.input), name(*exit.value));
      }
    }
  }

  void print_node(const Node& node) {
    std::vector<std::string> results;
    for (const Value* result : node.results()) {
      results.push_back(result == nullptr ? "None" : name(*result));
      if (result != nullptr && (options_.types || node.has_recorded_types)) {
        results.back() += ": " + to_string(result->type());
      }
    }
    put("  {} = {}", results.empty() ? "()" : fmt::format("{}", fmt::join(results, ", ")),
        call_text(node, [&](const Value& value) { return name(value); }));
    if (options_.origins) {
      if (node.origin.module >= 0) put(" in {}", node.origin.module);
      if (!node.origin.source.empty()) put(" at {}", quote(node.origin.source));
      if (node.origin.sequence >= 0) put(" seq {}", node.origin.sequence);
      if (node.origin.checkpoint >= 0) put(" checkpoint {}", node.origin.checkpoint);
      if (node.origin.is_saved_by_policy) put(" saves");
      if (node.origin.tracking != Tracking::On) put(" autograd {}", node.origin.tracking);
    }
    line("");
  }

  const Graph& graph_;
  TextOptions options_;
  std::vector<std::string> names_;
  std::string text_;
};

}  // namespace

// Defaults are left out, and what follows one is named.
std::string call_text(const Node& node, const std::function<std::string(const Value&)>& name) {
  std::vector<std::string> printed;
  for (size_t i = 0; i < node.args().size(); ++i) {
    const Parameter& parameter = node.op().schema.parameters[i];
    if (parameter.default_value == node.args()[i]) continue;
    const bool is_named = parameter.is_keyword_only || printed.size() != i;
    printed.push_back((is_named ? parameter.name + "=" : "") + to_string(node.args()[i], name));
  }
  return fmt::format("{}({})", short_op_name(node.op()), fmt::join(printed, ", "));
}

std::string to_text(const Graph& graph, TextOptions options) {
  return Printer(graph, options).run();
}

}  // namespace graphopt
