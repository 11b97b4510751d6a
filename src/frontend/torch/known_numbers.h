// The 0-dim tensors whose values follow from sizes alone. A trace does all its arithmetic on sizes
// with such tensors.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "frontend/torch/numbers.h"
#include "graphopt/graph.h"

namespace graphopt::readers {

struct KnownNumber {
  Number number;
  // Set if symbolic sizes went through float32: the range of sizes in which `number` is right.
  std::optional<Condition> float32_limits;

  // Nothing unless it can take the tensor's place at every size.
  [[nodiscard]] std::optional<Arg> as_arg() const {
    return float32_limits ? std::nullopt : to_arg(number);
  }
};

class KnownNumbers {
 public:
  [[nodiscard]] std::optional<KnownNumber> of(const Arg& arg) const;
  // What the call gives, in `dtype`, if that is known.
  [[nodiscard]] std::optional<KnownNumber> result_of(const Call& call, DType dtype) const;

  // The one element of a tensor that libtorch can compute from constants alone.
  [[nodiscard]] std::optional<Number> evaluate(const Graph& graph, Value* value) const;

  [[nodiscard]] bool is_written(const Value* base) const { return written_.contains(base); }

  void set(const Value* value, const KnownNumber& number) {
    numbers_.insert_or_assign(value, number);
  }
  void note_write(const Value* base, const std::optional<KnownNumber>& number);
  void note_constant(const Constant& constant);

 private:
  [[nodiscard]] std::optional<std::string> storage_of(const Graph& graph, Value* value,
                                                      int& budget) const;

  std::unordered_set<const Value*> written_;
  std::unordered_map<const Value*, KnownNumber> numbers_;
};

}  // namespace graphopt::readers
