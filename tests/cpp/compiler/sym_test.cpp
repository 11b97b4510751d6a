#include <algorithm>
#include <array>
#include <random>

#include "harness.h"
#include "ir/expression_parser.h"

using namespace graphopt;
using namespace graphopt::testing;

namespace {

const SymbolScope& scope() {
  static const SymbolScope symbols = {{"b", Sym::symbol("b", {.min = 2}, 4)},
                                      {"s", Sym::symbol("s", {2, 512}, 6)},
                                      {"k", Sym::symbol("k", {}, -3)}};
  return symbols;
}

Sym sym(std::string_view text) { return parse_whole(parse_sym, text, scope()); }
Truth truth(std::string_view text) { return prove(parse_whole(parse_condition, text, scope())); }

int64_t python_floordiv(int64_t a, int64_t b) { return (a - (((a % b) + b) % b)) / b; }

// An expression, and its value at each of some points, worked out without simplifying.
struct Sample {
  Sym expression;
  std::vector<int64_t> values;
};

}  // namespace

TEST_CASE("equal polynomials have one form") {
  CHECK(sym("(b + s)*(b - s)") == sym("b**2 - s*s"));
  CHECK(sym("(4*b*s + 2*s) // (2*s)") == sym("2*b + 1"));
  CHECK(sym("(s - 3)//2 + 1") == sym("(s - 1)//2"));
  CHECK(sym("(s//2)//3") == sym("s//6"));
  CHECK(sym("7*(s//7) + s % 7") == sym("s"));
  CHECK(sym("min(s, 512) + max(b*s, b)") == sym("s + b*s"));
  CHECK(sym("trunc(2.0*float(s))") == sym("2*s"));
  CHECK(to_string(sym("s % 2")) == "s % 2");
}

TEST_CASE("a query is answered yes, no or unknown") {
  CHECK(truth("b*s >= s + 2") == Truth::Yes);
  CHECK(truth("s % 4 < 4 and s//2 <= s") == Truth::Yes);
  CHECK(truth("2*b == 2*s + 1") == Truth::No);
  CHECK(truth("s > 512 or b == 1") == Truth::No);
  CHECK(truth("s % 2 == 0") == Truth::Unknown);
  CHECK(truth("b < s") == Truth::Unknown);
  CHECK(truth("k*s <= 0") == Truth::Unknown);
}

TEST_CASE("the indices of a reshape cancel") {
  const Sym row = Sym::variable(0, sym("b"));
  const Sym column = Sym::variable(1, sym("s + 1"));
  const Sym position = row * sym("s + 1") + column;
  CHECK(floordiv(position, sym("s + 1")) == row);
  CHECK(mod(position, sym("s + 1")) == column);
  CHECK(floordiv(row * 64 + Sym::variable(2, 64), 128) == floordiv(row, 2));
}

TEST_CASE("bad expressions are refused") {
  CHECK_THROWS_WITH(sym("b + t"), ContainsSubstring("'t' is not a declared symbol"));
  CHECK_THROWS_WITH(sym("b // 0"), ContainsSubstring("divided by zero"));
  CHECK_THROWS_WITH(sym("2**62 * 4"), ContainsSubstring("overflows"));
  CHECK_THROWS_WITH(sym("b / 2"), ContainsSubstring("expected an integer"));
  CHECK_THROWS_WITH(sym(std::string(5000, '(')), ContainsSubstring("nested"));
}

TEST_CASE("simplification, bounds, proofs and printing keep every value") {
  constexpr int kPoints = 24;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  std::map<std::string, Sample> leaves = {{"b", {sym("b")}}, {"s", {sym("s")}}, {"k", {sym("k")}}};
  for (int i = 0; i < kPoints; ++i) {
    leaves["b"].values.push_back(between(2, 9));
    leaves["s"].values.push_back(between(2, 40));
    leaves["k"].values.push_back(between(-20, 20));
  }

  const auto generate = [&](const auto& self, int depth) -> Sample {
    if (depth == 0) {
      const int64_t number = between(-4, 8);
      if (between(0, 2) == 0) return {number, std::vector(kPoints, number)};
      return std::next(leaves.begin(), between(0, 2))->second;
    }
    const Sample a = self(self, depth - 1);
    const Sample b = self(self, static_cast<int>(between(0, depth - 1)));
    const int64_t op = between(0, std::ranges::count(b.values, 0) > 0 ? 4 : 8);
    const auto apply = [op](const auto& x, const auto& y, const auto& divide) {
      using std::max, std::min;
      using T = decltype(x + y);
      if (op < 5) return std::array<T, 5>{x + y, x - y, x * y, min(x, y), max(x, y)}[op];
      return op < 7 ? divide(x, y) : x - y * divide(x, y);
    };
    Sample result{apply(a.expression, b.expression, floordiv)};
    for (int i = 0; i < kPoints; ++i)
      result.values.push_back(apply(a.values[i], b.values[i], python_floordiv));
    return result;
  };

  for (int round = 0; round < 3000; ++round) {
    const auto [expression, values] = generate(generate, 3);
    const std::string text = to_string(expression);
    CAPTURE(text);
    const Truth is_positive = prove(less(0, expression));
    const Sym reread = sym(text);
    for (int i = 0; i < kPoints; ++i) {
      const auto at_point = [&](const Atom& symbol) { return Sym(leaves[symbol.name].values[i]); };
      REQUIRE(expression.substitute(at_point).constant_term() == values[i]);
      REQUIRE(reread.substitute(at_point).constant_term() == values[i]);
      REQUIRE((expression.bounds().min <= values[i] && values[i] <= expression.bounds().max));
      REQUIRE(is_positive != (values[i] > 0 ? Truth::No : Truth::Yes));
    }
  }
}
