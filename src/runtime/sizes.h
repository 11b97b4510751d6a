#pragma once

#include <dlpack/dlpack.h>

#include <span>
#include <string>
#include <vector>

#include "runtime/program.h"

namespace graphopt::runtime {

// A tensor's type in numbers.
struct ConcreteType {
  DLDataType dtype{};
  i64 offset = 0;
  std::span<const i64> sizes;
  std::span<const i64> strides;

  [[nodiscard]] i64 element_bytes() const { return dtype.bits / 8; }
};

ConcreteType concrete_type(const TensorEntry& tensor, const i64* integers);

// A program's numbers for given values of its symbols.
struct Sizes {
  // Throws a Failure if one of them, or of the guards' numbers, does not fit 64 bits.
  Sizes(const Program& program, std::vector<i64> symbol_values, int late_symbols_known);

  [[nodiscard]] ConcreteType of(const TensorEntry& tensor) const {
    return concrete_type(tensor, integers.data());
  }

  // Throws a Failure that says that `what` is too large at these sizes.
  [[noreturn]] void refuse(const Program& program, const std::string& what) const;

  std::vector<i64> symbols;
  int stage;  // how many late symbols are known; the others have their least values
  std::vector<i64> integers;
  std::vector<double> reals;
};

}  // namespace graphopt::runtime
