#include "frontend/torch/numbers.h"

namespace graphopt::readers {

std::optional<Number> to_number(const Arg& arg) {
  if (arg.is<bool>()) return constant_truth(arg.as<bool>());
  if (arg.is<Sym>()) return arg.as<Sym>();
  return arg.is<Real>() ? std::optional<Number>(arg.as<Real>()) : std::nullopt;
}

std::optional<Arg> to_arg(const Number& number) {
  if (const auto* integer = std::get_if<Sym>(&number)) return *integer;
  if (const auto* real = std::get_if<Real>(&number)) return *real;
  const Truth truth = prove(std::get<Condition>(number));
  return truth == Truth::Unknown ? std::nullopt : std::optional<Arg>(truth == Truth::Yes);
}

}  // namespace graphopt::readers
