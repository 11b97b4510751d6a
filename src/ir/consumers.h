// What is done with each value, seen through any views of it.
#pragma once

#include <array>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

struct Consumers {
  int count = 0;             // nodes other than views, and exits
  bool need_memory = false;  // one is an exit or a library call, which cannot compute the value
  bool broadcast = false;    // one reads each element several times
};

class ConsumerAnalysis {
 public:
  explicit ConsumerAnalysis(const Graph& graph);

  // `base` is no view.
  [[nodiscard]] const Consumers& of(const Value& base, Phase phase) const {
    return consumers_[base.id()][static_cast<size_t>(phase)];
  }
  // Value::base, in constant time.
  [[nodiscard]] Value* base(Value* value) const {
    return bases_[value->id()] != nullptr ? bases_[value->id()] : value;
  }

 private:
  std::vector<Value*> bases_;
  std::vector<std::array<Consumers, 2>> consumers_;
};

// At the example sizes.
int64_t example_elements(const Value& value);

}  // namespace graphopt
