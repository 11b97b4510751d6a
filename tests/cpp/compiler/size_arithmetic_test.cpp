#include "support/size_arithmetic.h"

#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <limits>

#include "ir/arithmetic.h"

namespace graphopt {
namespace {

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

TEST_CASE("a quotient is rounded down, and is 0 for a zero divisor") {
  for (int a = -9; a <= 9; ++a) {
    for (int b = -4; b <= 4; ++b)
      CHECK(floor_quotient(a, b) == (b == 0 ? 0 : std::floor(static_cast<double>(a) / b)));
  }
}

TEST_CASE("the compiler and generated code agree on what overflows") {
  const auto overflows = [](i64 (Checked::*operation)(i64, i64), int64_t a, int64_t b) {
    Checked exact;
    (exact.*operation)(a, b);
    return exact.overflowed;
  };
  for (const auto& [name, operation, harmless, too_much] :
       {std::tuple("add", &Checked::add, 1, -1), std::tuple("sub", &Checked::subtract, -1, 1),
        std::tuple("mul", &Checked::multiply, 1, 2),
        std::tuple("floordiv", &Checked::divide, -2, -1)}) {
    CHECK_FALSE(overflows(operation, kLowest, harmless));
    CHECK(compute(name, {Sym(kLowest), Sym(harmless)}).has_value());
    CHECK(overflows(operation, kLowest, too_much));
    CHECK_THROWS(compute(name, {Sym(kLowest), Sym(too_much)}));
  }
}

TEST_CASE("arithmetic by name stays in integers where Python does") {
  const Sym n = Sym::symbol("n", {1, 100}, 6);
  CHECK(std::get<Sym>(compute("pow", {n, Sym(2)}).value()) == n * n);
  CHECK(std::get<Sym>(compute("add", {n, constant_truth(true)}).value()) == n + 1);
  CHECK(std::get<Real>(compute("pow", {Sym(2), Sym(-1)}).value()).example() == 0.5);
  CHECK(std::get<Real>(compute("truediv", {n, Sym(4)}).value()).example() == 1.5);
  CHECK_FALSE(compute("floordiv", {n, Real(1.5)}).has_value());
}

}  // namespace
}  // namespace graphopt
