// Builds a graph from the calls that a model makes, which may be to any op that PyTorch has.
#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "frontend/late_sizes.h"
#include "frontend/torch/known_numbers.h"
#include "frontend/torch/layouts.h"
#include "graphopt/builder.h"

namespace graphopt::readers {

// Tuples and lists are flattened.
using Results = std::vector<Arg>;

class Recorder {
 public:
  Recorder(Graph& graph, std::vector<std::string> keep) : graph_(graph), keep_(std::move(keep)) {}

  Origin origin;
  bool is_grad_enabled = true;
  std::vector<int> frozen_inputs;  // those that the file says need no gradient
  // Set while a derivative is recorded. Autograd would start a GPU for a tensor that claims to be
  // on one, so all then claim the CPU, and this is the device that they mean.
  std::optional<std::string> derivative_device;
  // The symbol to use for the next size that comes from the data. It is reset when it is used.
  std::optional<Sym> next_late_size;

  [[nodiscard]] Graph& graph() const { return graph_; }
  [[nodiscard]] const std::vector<std::string>& keep() const { return keep_; }
  [[nodiscard]] Layouts& layouts() { return layouts_; }
  [[nodiscard]] Builder builder() const { return {graph_, nullptr, Phase::Forward, origin}; }

  // `args` are bound to the schema. `recorded` serves if the types cannot be inferred.
  Results call(const Op& op, std::vector<Arg> args, const Types* recorded = nullptr);
  Results call(std::string_view op, std::vector<Arg> args, Keywords keywords = {});
  Value* tensor(std::string_view op, std::vector<Arg> args, Keywords keywords = {});
  // The op as it is, whatever it could be expanded to.
  Results add(const Op& op, std::vector<Arg> args, const Types* recorded = nullptr);

  // `storage` is that of the dense `type`. Without a label it gets one of its own.
  Value* add_weight(std::string label, Input::Role role, const TensorType& type,
                    std::string storage);
  // A literal, of which each run has its own copy.
  Value* add_literal(const TensorType& type, std::string storage);
  // The value stands for a tensor in the model's file, which is laid out there as `type`.
  void note_stored(const Value* value, const TensorType& type);
  // Whether it is the very tensor that the caller or the model holds, and no view of that.
  [[nodiscard]] bool outlasts_call(const Value* value) const {
    return value->kind() == Value::Kind::Input || stored_.contains(value);
  }
  // Whether anything has been written to its storage so far.
  [[nodiscard]] bool is_written(Value* value) const { return numbers_.is_written(value->base()); }

  Value* tensor_of(const Number& number);
  // The number in a 0-dim tensor, if it follows from sizes and constants.
  [[nodiscard]] std::optional<Number> plain_number_in(Value* value) const;
  // What item() gives.
  Number number_in(Value* value);

  Sym new_late_size(Interval bounds);
  [[nodiscard]] bool depends_on_data(const Condition& condition) const;
  // Its truth at the example sizes, with a guard for the others.
  bool assume(const Condition& condition, const std::string& reason);

  // Returns its index among the outputs.
  int add_output(Value* value);
  void add_mutation(Value* input, Value* updated);
  // Makes in-place ops functional.
  void finish();

 private:
  Results translate(const Op& op, std::vector<Arg> args, const Types* recorded);
  std::optional<Results> add_with_late_size(const Call& call, const Types* recorded);
  Results add_writer(const Op& op, std::vector<Arg> args, const Types* recorded);
  Types types_of(const Call& call, const Types* recorded);
  void inline_numbers(const Op& op, std::vector<Arg>& args) const;
  Sym take_late_size(const Sym& limit);

  Graph& graph_;
  std::vector<std::string> keep_;
  KnownNumbers numbers_;
  LateSizes late_sizes_;
  std::vector<Sym> late_symbols_;
  std::unordered_set<const Node*> writers_;
  std::unordered_set<const Value*> stored_;
  Layouts layouts_{*this};
  bool is_inside_call_ = false;
  // Both sides of each view that libtorch makes, and that is therefore a copy.
  std::unordered_map<const Value*, const Op*> copied_views_;
  int output_count_ = 0;
};

}  // namespace graphopt::readers
