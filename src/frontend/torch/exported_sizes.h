// The symbols, types and guards of an exported program.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "format/json_args.h"
#include "frontend/torch/recorder.h"

namespace graphopt::readers {

// The schema spells a union as an object with one key.
struct Variant {
  explicit Variant(const Json& json);
  std::string kind;
  const Json& value;
};

DType exported_dtype(const Json& number);
std::string exported_device(const Json& device);

class ExportedSizes {
 public:
  // Declares the symbols that the inputs' sizes hold.
  ExportedSizes(const Json& program, Graph& graph);

  // Of a SymInt, a SymFloat or a SymBool.
  [[nodiscard]] Number number(const Json& json) const;
  [[nodiscard]] TensorType type(const Json& meta) const;

  // The name of the symbol that a SymInt is, if that has no value yet.
  [[nodiscard]] std::optional<std::string> unbound_symbol(const Json& json) const;
  [[nodiscard]] Interval bounds(const std::string& symbol) const;
  void bind(const std::string& symbol, const Sym& value) {
    symbols_.insert_or_assign(symbol, value);
  }

 private:
  void learn_example(const Json& size, Graph& graph);

  const Json& ranges_;
  std::map<std::string, Sym> symbols_;
};

// Adds a guard that is written as Python over the arguments: "L['x'].size()[0] % 2 == 0".
void add_exported_guard(Graph& graph, const std::string& code);

}  // namespace graphopt::readers
