// The nodes of an exported program's graph, or of one inside it.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "frontend/torch/exported_sizes.h"

namespace graphopt::readers {

class ExportedNodes {
 public:
  ExportedNodes(const Json& body, Recorder& recorder, ExportedSizes& sizes)
      : body_(body), recorder_(recorder), sizes_(sizes) {}

  // `make` runs when the name is first used.
  void define(const std::string& name, std::function<Value*()> make) {
    makers_[name] = std::move(make);
  }
  // The name stands for a tensor subclass. `part` gives the plain tensor at a path such as "qdata".
  using Parts = std::function<Value*(const std::string& path)>;
  void define_wrapper(const std::string& name, Parts part) { wrappers_[name] = std::move(part); }
  // Adds the graph's input for an Argument that is a tensor or a symbolic integer; or null.
  Value* add_input(const Json& argument, const std::string& label);

  void run();

  // Of an Argument.
  Arg arg(const Json& argument);
  // Nothing unless the Argument is a symbolic number.
  [[nodiscard]] std::optional<Number> number(const Json& argument) const;
  Value* lookup(const std::string& name);

 private:
  struct Output {
    std::string name;
    const Json* meta = nullptr;  // of a tensor
    const Json* size = nullptr;  // of a symbolic integer
  };

  void read_node(const Json& node);
  void read_op(const Json& node, const std::string& name, const std::vector<Output>& outputs);
  void read_inner_tensor(const Json& node, const std::string& result);
  void require_recorded_layout(const Json& node, const std::string& observer);
  void rename(const Value* before, Value* after);
  Results read_higher_order(const Json& node, const std::string& name, const Types* recorded);
  Results inline_graph(const Json& graph, const std::vector<const Json*>& operands);
  Subgraph subgraph(const Json& graph);
  Arg::List operand_list(const Json& argument);
  void set_origin(const Json& metadata);
  void add_outputs(const Json& argument, std::vector<Output>& outputs) const;
  [[nodiscard]] std::optional<Types> recorded_types(const std::vector<Output>& outputs) const;
  void bind_results(const std::vector<Output>& outputs, const Results& results, size_t first_new);

  const Json& body_;
  Recorder& recorder_;
  ExportedSizes& sizes_;
  std::map<std::string, std::function<Value*()>> makers_;
  std::map<std::string, Parts> wrappers_;
  std::map<std::string, Value*> values_;
  std::map<std::pair<int, std::string>, int> modules_;  // by parent and key
};

}  // namespace graphopt::readers
