#include <array>
#include <catch2/catch_test_macros.hpp>
#include <stdexcept>

#include "runtime/routine.h"

namespace graphopt::runtime {
namespace {

Operand vector_of(int64_t length) { return {true, {kDLFloat, 32, 1}, {length}, {1}}; }

template <class Description>
RoutineSpec spec_with(const Description& description) {
  RoutineSpec spec;
  spec.description.append(description);
  return spec;
}

TEST_CASE("a description with lists is read back as it was written") {
  const Routines::TorchCall written{.arguments = {vector_of(3), {}},
                                    .results = {vector_of(5)},
                                    .text = "an op",
                                    .integers = {7, -8, 9},
                                    .reals = {0.5}};
  const auto read = spec_with(written).read<Routines::TorchCall>();
  REQUIRE(read.arguments.size() == 2);
  REQUIRE(read.results.size() == 1);
  CHECK(read.results[0].sizes == written.results[0].sizes);
  CHECK(read.text == written.text);
  CHECK(read.integers == written.integers);
  CHECK(read.reals == written.reals);

  std::array<float, 3> memory{};
  const std::array<void*, 3> data{memory.data(), &memory[1], &memory[2]};
  CHECK(read.arguments[0].in(data.data()) == data[0]);
  CHECK(read.arguments[1].in(data.data()) == nullptr);
  CHECK(read.results[0].in(data.data()) == data[2]);
}

TEST_CASE("a description that is cut short is refused") {
  RoutineSpec spec = spec_with(Routines::Convolution{.window = {.groups = 2, .stride = {1, 3}}});
  CHECK(spec.read<Routines::Convolution>().window.stride == std::vector<int64_t>{1, 3});
  spec.description.integers.pop_back();
  CHECK_THROWS_AS(spec.read<Routines::Convolution>(), std::out_of_range);
}

}  // namespace
}  // namespace graphopt::runtime
