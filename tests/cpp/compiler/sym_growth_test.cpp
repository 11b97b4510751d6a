#include "ir/sym_growth.h"

#include <algorithm>
#include <functional>
#include <random>

#include "harness.h"

using namespace graphopt;
using namespace graphopt::testing;

namespace {

// What an op makes of a size. On constants it computes the number, with nothing to simplify.
using Link = std::function<Sym(const Sym& size, const Sym& k)>;

Sym sliced(const Sym& size, const Sym& start, const Sym& end, int64_t step = 1) {
  const auto clamped = [&](const Sym& bound) {
    return bound.example() < 0 ? max(bound + size, 0) : min(bound, size);
  };
  return ceildiv(max(clamped(end) - clamped(start), 0), step);
}

const std::vector<Link>& links() {
  using S = const Sym&;
  static const std::vector<Link> all = {
      [](S n, S) { return sliced(n, 1, n); },
      [](S n, S) { return sliced(n, 0, -1); },
      [](S n, S) { return sliced(n, 2, -3); },
      [](S n, S) { return sliced(n, 1, 900); },
      [](S n, S) { return sliced(n, -800, n); },
      [](S n, S) { return sliced(n, 1, n, 2); },
      [](S n, S k) { return sliced(n, k, n); },
      [](S n, S) { return sliced(n, 3, n) + sliced(n, 0, 3); },
      [](S n, S) { return sliced(n, 0, n, 2) + sliced(n, 1, n, 2); },
      [](S n, S) { return sliced(n + 5, 2, -2); },
      [](S n, S) { return sliced(2 * n, 1, -1, 2); },
      [](S n, S) { return floordiv(n - 1, 2) + 1; },
      [](S n, S) { return tightened(n - ceildiv(n, 2)) + 7; },
      [](S n, S) { return n + mod(-n, 8); },
  };
  return all;
}

const Sym kSize = Sym::symbol("n", {.min = 0}, 1000);
const Sym kStart = Sym::symbol("k", {.min = 0}, 2);

Sym after(const std::vector<size_t>& chain, Sym size, const Sym& start) {
  for (const size_t link : chain) size = links()[link](size, start);
  return size;
}

void check_values(const std::vector<size_t>& chain, const Sym& formula) {
  for (const int64_t n : {0, 1, 2, 3, 7, 40, 41, 799, 903, 1000, 123'457}) {
    const int64_t k = n % 5;
    const Sym value =
        formula.substitute([&](const Atom& symbol) { return symbol.name == "n" ? n : k; });
    REQUIRE(value.constant_term() == after(chain, n, k).constant_term());
  }
}

}  // namespace

TEST_CASE("a size grows no faster than a chain that repeats one op") {
  constexpr int kLength = 70;
  for (size_t link = 0; link < links().size(); ++link) {
    CAPTURE(link);
    const std::vector<size_t> chain(kLength, link);
    Sym size;
    CHECK_NOTHROW(size = after(chain, kSize, kStart));
    CHECK(weight(size) <= 4 * kLength);
    check_values(chain, size);
  }
}

TEST_CASE("a size keeps its value through a chain of different ops") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int round = 0; round < 300; ++round) {
    std::vector<size_t> chain(10);
    std::ranges::generate(chain, [&] { return random() % links().size(); });
    CAPTURE(chain);
    check_values(chain, after(chain, kSize, kStart));
  }
}

TEST_CASE("a size that cannot be kept small is refused") {
  const auto grow = [] {
    Sym size = kSize;
    for (int step = 0; step < 40; ++step) size = floordiv(size, 3) + floordiv(2 * size + 1, 5) + 9;
  };
  CHECK_THROWS_AS(grow(), UnsupportedError);
}
