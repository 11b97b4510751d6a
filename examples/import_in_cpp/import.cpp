// Reads a model as another compiler's importer would, and prints it in a dialect of its own.
#include <iostream>
#include <map>
#include <string>

#include "graphopt/compile.h"
#include "graphopt/error.h"

namespace {

using graphopt::Value;

class Importer {
 public:
  void import(const graphopt::Graph& graph) {
    for (const graphopt::Input& input : graph.inputs()) {
      // A stored weight is the storage of its type, which is dense.
      std::cout << define(*input.value) << " = "
                << (input.weight ? "weight " + std::to_string(input.weight->size()) + " bytes"
                                 : "input " + input.label)
                << '\n';
    }
    for (const auto& [value, bytes] : graph.constants()) {
      if (value->is_used())
        std::cout << define(*value) << " = constant " << bytes->size() << " bytes\n";
    }
    for (const graphopt::Guard& guard : graph.guards())
      std::cout << "assert " << to_string(guard.condition) << '\n';
    for (const graphopt::Node* node : graph.nodes()) import(*node);
    for (const graphopt::Exit& output : graph.exits(graphopt::Exit::Kind::Output))
      std::cout << "return " << registers_.at(output.value) << '\n';
  }

 private:
  void import(const graphopt::Node& node) {
    std::string call = short_op_name(node.op());
    // Every parameter of the schema has its argument, with the defaults filled in.
    for (size_t i = 0; i < node.args().size(); ++i) {
      call += " " + node.op().schema.parameters[i].name + "=" +
              to_string(node.args()[i], [&](const Value& value) { return registers_.at(&value); });
    }
    for (const Value* result : node.results()) {
      if (result != nullptr) std::cout << define(*result) << ' ';
    }
    std::cout << "= " << call << '\n';
  }

  std::string define(const Value& value) {
    const std::string name = "r" + std::to_string(registers_.size());
    registers_[&value] = name;
    std::string type;
    for (const graphopt::Sym& size : value.type().sizes)
      type += size.is_constant() ? to_string(size) + "x" : "(" + to_string(size) + ")x";
    return name + ": tensor<" + type + to_string(value.type().dtype) + ">";
  }

  std::map<const Value*, std::string> registers_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw graphopt::InputError("usage: import_in_cpp MODEL [INPUT=SIZES...]");
  graphopt::ReadOptions reading;
  for (int i = 2; i < argc; ++i) reading.shapes.push_back(graphopt::ShapeHint::parse(argv[i]));
  const std::unique_ptr<graphopt::Graph> graph = graphopt::read_graph(argv[1], reading);
  graphopt::compile(*graph, {.emit = graphopt::Emit::Ir, .opset = graphopt::Opset::Core});
  Importer().import(*graph);
  return 0;
} catch (const graphopt::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return static_cast<int>(error.kind());
}
