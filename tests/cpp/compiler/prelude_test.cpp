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

TEST_CASE("a lane draws what a scalar would, across 2^32") {
  const generated::i64 first = (generated::i64{1} << 32) - 5;
  const auto lanes = generated::uniform<4>(7, 1, first, 3);
  for (int lane = 0; lane < 4; ++lane) {
    CHECK(float{lanes[lane]} == generated::uniform<1>(7, 1, first + (3 * lane), 0));
  }
}

TEST_CASE("a tail touches only its own elements") {
  const std::array<float, 3> from = {1, 2, 3};
  std::array<float, 4> to = {9, 9, 9, 9};
  const generated::FirstLanes three{3};
  generated::store(to.data(), generated::load<4>(from.data(), three) * 2, three);
  CHECK(to == std::array<float, 4>{2, 4, 6, 9});
}
