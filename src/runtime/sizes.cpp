#include "runtime/sizes.h"

namespace graphopt::runtime {

ConcreteType concrete_type(const TensorEntry& tensor, const i64* integers) {
  const i64* numbers = integers + tensor.type.first;
  const size_t rank = tensor.type.count / 2;
  return {{tensor.dtype_code, tensor.dtype_bits, 1},
          numbers[0],
          {numbers + 1, rank},
          {numbers + 1 + rank, rank}};
}

Sizes::Sizes(const Program& program, std::vector<i64> symbol_values, int late_symbols_known)
    : symbols(std::move(symbol_values)),
      stage(late_symbols_known),
      integers(program.integers.begin(), program.integers.end()),
      reals(program.real_count) {
  std::vector<i64> values(program.value_count);
  program.evaluate(symbols.data(), values.data(), reals.data());
  for (const Formula& formula : program.formulas)
    integers[formula.position] = values[formula.value];
}

}  // namespace graphopt::runtime
