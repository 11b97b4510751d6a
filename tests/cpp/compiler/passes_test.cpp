#include "graphopt/passes.h"

#include "harness.h"

using namespace graphopt;
using namespace graphopt::testing;

namespace {

std::vector<std::string> saved_after_partition(std::string_view text) {
  const auto graph = graph_of(text);
  decompose(*graph);
  partition(*graph);
  verify(*graph);
  std::vector<std::string> names;
  for (const Value* value : graph->saved()) names.push_back(value->name());
  return names;
}

using Names = std::vector<std::string>;

}  // namespace

TEST_CASE("dead code goes, and effects stay") {
  check_pass(eliminate_dead_code, R"ir(
    op "mylib::log(Tensor x) -> ()"
    argument %x: f32[4]
    %a = aten.exp(%x)
    %b = aten.neg(%a)
    %c = aten.sin(%x)
    () = mylib.log(%c)
    output %x)ir",
             R"ir(
    op "mylib::log(Tensor x) -> ()"
    argument %x: f32[4]
    %c = aten.sin(%x)
    () = mylib.log(%c)
    output %x)ir");
}

TEST_CASE("equal nodes merge, across the phases and in either operand order") {
  check_pass(eliminate_common_subexpressions, R"(
    argument %x: f32[4]
    argument %y: f32[4]
    %a = aten.mul.Tensor(%x, %y)
    %out = aten.exp(%a)
    output %out
    backward:
    %b = aten.mul.Tensor(%y, %x)
    gradient %x = %b)",
             R"(
    argument %x: f32[4]
    argument %y: f32[4]
    %a = aten.mul.Tensor(%x, %y)
    %out = aten.exp(%a)
    output %out
    backward:
    gradient %x = %a)");
}

TEST_CASE("nodes that only look equal stay apart") {
  constexpr std::string_view kGraph = R"(
    argument %x: f32[4]
    argument %y: f32[4]
    %scaled = aten.add.Tensor(%x, %y, alpha=2)
    %swapped = aten.add.Tensor(%y, %x, alpha=2)
    %zero = aten.mul.Tensor(%x, 0.0)
    %negative_zero = aten.mul.Tensor(%x, -0.0)
    %draw = aten.rand_like(%x)
    %another_draw = aten.rand_like(%x)
    %first = aten.neg(%x)
    %second = aten.neg(%x)
    output %first
    output %second)";
  check_pass(eliminate_common_subexpressions, kGraph, kGraph);
}

TEST_CASE("identities go, unless an output would then alias an input or -0 would survive") {
  check_pass(remove_identities, R"(
    argument %x: f32[4]
    %a = aten.detach(%x)
    %b = aten.slice.Tensor(%a, 0, 0, 100)
    %c = aten.mul.Tensor(%b, 1)
    %d = aten.clone(%c)
    %e = aten.add.Tensor(%c, 0)
    %f = aten.neg(%e)
    output %d
    output %f)",
             R"(
    argument %x: f32[4]
    %d = aten.clone(%x)
    %e = aten.add.Tensor(%x, 0)
    %f = aten.neg(%e)
    output %d
    output %f)");
}

TEST_CASE("constants fold") {
  // [1, 2] becomes [3, 6].
  check_pass(fold_constants, R"(
    argument %x: f32[2]
    constant %c: f32[2] = "AACAPwAAAEA="
    %twice = aten.mul.Tensor(%c, 2)
    %thrice = aten.add.Tensor(%twice, %c)
    %y = aten.add.Tensor(%x, %thrice)
    output %y)",
             R"(
    argument %x: f32[2]
    constant %thrice: f32[2] = "AABAQAAAwEA="
    %y = aten.add.Tensor(%x, %thrice)
    output %y)");
}

TEST_CASE("decomposition keeps each value's type, and leaves kept ops whole") {
  constexpr std::string_view kGraph = R"(
    argument %x: bf16[4, 8]
    %y = aten.mean.dim(%x, [1])
    output %y)";
  check_pass(decompose, kGraph, R"(
    argument %x: bf16[4, 8]
    %_to_copy = aten._to_copy(%x, dtype=f32)
    %sum = aten.sum.dim_IntList(%_to_copy, [1], True)
    %div = aten.div.Tensor(%sum, 8)
    %view = aten.view(%div, [4])
    %y = graphopt.copy(%view, bf16, [4], [1])
    output %y)");
  const std::string kept = "keep \"aten.mean\"" + std::string(kGraph);
  check_pass(decompose, kept, kept);
}

TEST_CASE("a pointwise chain is saved once, at its start") {
  CHECK(saved_after_partition(R"(
    argument %x: f32[64, 64]
    %h = aten.mm(%x, %x)
    %a = aten.tanh(%h)
    %b = aten.exp(%h)
    %y = aten.mul.Tensor(%a, %b)
    output %y
    backward:
    tangent %dy: f32[64, 64] of 0
    %da = aten.mul.Tensor(%dy, %a)
    %dx = aten.mul.Tensor(%da, %b)
    gradient %x = %dx)") == Names{"h"});
}

TEST_CASE("random numbers are saved, at their smallest") {
  CHECK(saved_after_partition(R"(
    argument %x: f32[64]
    %draw = aten.rand_like(%x)
    %mask = aten.lt.Scalar(%draw, 0.5)
    %y = aten.mul.Tensor(%x, %mask)
    output %y
    backward:
    tangent %dy: f32[64] of 0
    %dx = aten.mul.Tensor(%dy, %mask)
    gradient %x = %dx)") == Names{"mask"});
}

TEST_CASE("backward gets a copy of an input that forward overwrites") {
  CHECK(saved_after_partition(R"(
    argument %x: f32[64]
    buffer %state: f32[64]
    %y = aten.mul.Tensor(%x, %state)
    output %y
    mutate %state = %y
    backward:
    tangent %dy: f32[64] of 0
    %dx = aten.mul.Tensor(%dy, %state)
    gradient %x = %dx)") == Names{"copy"});
}
