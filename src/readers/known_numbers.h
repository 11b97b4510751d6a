// The 0-dim tensors whose values follow from sizes alone. A trace does all its arithmetic on sizes
// with such tensors.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "graphopt/graph.h"
#include "readers/numbers.h"

namespace graphopt::readers {

class KnownNumbers {
 public:
  [[nodiscard]] std::optional<Number> of(const Arg& arg) const;
  // What the call gives, in `dtype`, if that is known.
  [[nodiscard]] std::optional<Number> result_of(const Call& call, DType dtype) const;

  // The one element of a tensor that libtorch can compute from constants alone.
  [[nodiscard]] std::optional<Number> evaluate(const Graph& graph, Value* value) const;

  void set(const Value* value, const Number& number) { numbers_.insert_or_assign(value, number); }
  void note_write(const Value* base, const std::optional<Number>& number);
  void note_constant(const Constant& constant);

 private:
  [[nodiscard]] std::optional<std::string> storage_of(const Graph& graph, Value* value,
                                                      int& budget) const;

  std::unordered_set<const Value*> written_;
  std::unordered_map<const Value*, Number> numbers_;
};

}  // namespace graphopt::readers
