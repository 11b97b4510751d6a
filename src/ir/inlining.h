// Copies nodes from one graph into another.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "graphopt/builder.h"

namespace graphopt {

TensorType substituted(TensorType type, const Sym::Substitution& values);
// Its tensors stay as they are.
Arg substituted(const Arg& arg, const Sym::Substitution& values);

// Adds a call that was traced elsewhere, perhaps on operands with other strides. A built-in op's
// types are inferred, and any other op's are `recorded`. Returns its results.
std::vector<Value*> add_traced(Builder& builder, const Op& op, std::vector<Arg> args,
                               const Types& recorded);

// Builds values of `source` in the builder's graph, which has the same op table.
class Inliner {
 public:
  // The source's guards become the other graph's. `sizes` gives its symbols in that graph's terms.
  Inliner(const Graph& source, Builder& builder, Sym::Substitution sizes = {});

  void bind(const Value* in_source, Value* value) { copies_[in_source] = value; }
  // Copies the nodes that `values` need, in their order. Null stays null.
  std::vector<Value*> build(std::vector<Value*> values);

 private:
  Value* copy_of(Value* value);
  void copy(const Node& node);

  const Graph& source_;
  Builder& builder_;
  Sym::Substitution sizes_;
  std::unordered_map<const Value*, Value*> copies_;
};

}  // namespace graphopt
