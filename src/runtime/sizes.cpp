#include "runtime/sizes.h"

#include "runtime/failure.h"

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
  if (!program.evaluate(symbols.data(), values.data(), reals.data()))
    refuse(program, "a size, an index or a byte count");
  if (program.failed_guard(symbols.data(), stage) == kGuardOverflowed)
    refuse(program, "a number in a guard");
  for (const Formula& formula : program.formulas)
    integers[formula.position] = values[formula.value];
}

void Sizes::refuse(const Program& program, const std::string& what) const {
  std::string values;
  for (int i = 0; i < program.observations.count + stage; ++i)
    values += std::string(i == 0 ? ", with " : ", ") + program.symbols[i] + " = " +
              std::to_string(symbols[i]);
  throw Failure(stage == 0 ? GRAPHOPT_BAD_ARGUMENT : GRAPHOPT_FAILED,
                what + " overflows 64 bits" + values +
                    "\n  help: use smaller sizes, or split the call into several");
}

}  // namespace graphopt::runtime
