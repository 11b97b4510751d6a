#include <array>
#include <catch2/catch_test_macros.hpp>

#include "codegen/cpu/prelude/elementary.h"
#include "codegen/cpu/prelude/memory.h"
#include "codegen/cpu/prelude/random.h"

namespace generated = graphopt::generated;

TEST_CASE("Threefry gives its published first words") {
  CHECK(generated::threefry(0, 0U, 0U) == 0x6b200159U);
  CHECK(generated::threefry(~generated::u64{0}, ~0U, ~0U) == 0x1cb996fcU);
}

TEST_CASE("a lane draws what a scalar would, across 2^32 in either direction") {
  for (const generated::i64 step : {3, -3}) {
    const generated::i64 first = (generated::i64{1} << 32) - step - 1;
    const auto strong = generated::draw<4>(7, first, step);
    const auto quick = generated::quick_draw<4>(7, first, step);
    for (int lane = 0; lane < 4; ++lane) {
      CHECK(float{strong[lane]} == generated::draw(7, first + (step * lane)));
      CHECK(float{quick[lane]} == generated::quick_draw(7, first + (step * lane)));
    }
  }
}

TEST_CASE("a quick draw depends on the high halves of its key and its position") {
  const generated::i64 high = generated::i64{1} << 32;
  CHECK(generated::quick_draw(7, 5) != generated::quick_draw(7 + high, 5));
  CHECK(generated::quick_draw(7, 5) != generated::quick_draw(7, 5 + high));
}

TEST_CASE("a tail touches only its own elements") {
  const std::array<float, 3> from = {1, 2, 3};
  std::array<float, 4> to = {9, 9, 9, 9};
  const generated::FirstLanes three{3};
  generated::store(to.data(), generated::load<4>(from.data(), three) * 2, three);
  CHECK(to == std::array<float, 4>{2, 4, 6, 9});
}
