// What becomes of a pattern's backward.
#include "rewriting.h"

namespace {

// y = x + exp(x) * w
const std::string kResidual = R"(
  argument %x: f32[4]
  parameter %w: f32[4]
  %e = aten.exp(%x) seq 0
  %d = aten.detach(%e) seq 0
  %m = aten.mul.Tensor(%e, %w) seq 1
  %y = aten.add.Tensor(%x, %m) seq 2
  output %y
backward:
  tangent %dy: f32[4] of 0
  %dw = aten.mul.Tensor(%dy, %e) seq 1
  %de = aten.mul.Tensor(%dy, %w) seq 1
  %through = aten.mul.Tensor(%de, %d) seq 0
  %dx = aten.add.Tensor(%dy, %through)
  gradient %x = %dx
  gradient %w = %dw
)";

const std::string kOps = R"(
op my::f(Tensor x, Tensor w) -> Tensor:
    -> x
op my::df(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor):
    -> x, w
)";

std::string with_backward(const std::string& pattern) {
  return kOps + "rule r(x, w):\n match " + pattern +
         "\n replace my::f(x, w)\n backward g\n gradient x, w = my::df(g, x, w)\n";
}

}  // namespace

TEST_CASE("without a backward half, what backward needs is recomputed there") {
  const Rewritten result =
      rewrite(kResidual, kOps + "rule r(x, w):\n match exp(x) * w\n replace my::f(x, w)");
  CHECK(result.rules[0].recomputed_nodes == 1);
  CHECK_THAT(result.text,
             ContainsSubstring("backward:\ntangent %dy: f32[4] of 0\n%e = aten.exp(%x)\n"));
}

TEST_CASE("a backward half replaces only its own part of a gradient") {
  const Rewritten result = rewrite(kResidual, with_backward("exp(x) * w"));
  CHECK(result.rules[0].replaced_backwards == 1);
  CHECK(result.text == lines(R"(
      %f = my.f(%x, %w)
      %y = aten.add.Tensor(%x, %f)
      output %y
    backward:
      tangent %dy: f32[4] of 0
      %df, %df_1 = my.df(%dy, %x, %w)
      %dx = aten.add.Tensor(%dy, %df)
      gradient %x = %dx
      gradient %w = %df_1)"));
}

TEST_CASE("a gradient that the pattern only passes on is not counted twice") {
  CHECK_THAT(rewrite(kResidual, with_backward("x + exp(x) * w")).text,
             ContainsSubstring(
                 "%df, %df_1 = my.df(%dy, %x, %w)\ngradient %x = %df\ngradient %w = %df_1\n"));
}

TEST_CASE("a backward half may cover what an earlier rule made") {
  const std::string rules = "rule first(x):\n match exp(x)\n replace expm1(x) + 1\n" +
                            with_backward("(expm1(x) + 1) * w");
  CHECK_THAT(rewrite(kResidual, rules).text,
             ContainsSubstring("aten.add.Tensor(%dy, %df)") && !ContainsSubstring("exp"));
}

TEST_CASE("an op that is put after a value may have its own derivative") {
  const Rewritten result = rewrite(
      kResidual, "rule r(x):\n match e = exp(x)\n replace -e\n backward g\n gradient e = -g");
  CHECK_THAT(result.text, ContainsSubstring("%dw = aten.mul.Tensor(%dy, %neg)") &&
                              ContainsSubstring("%neg_1 = aten.neg(%de)") &&
                              ContainsSubstring("%through = aten.mul.Tensor(%neg_1, %e)"));
}

TEST_CASE("a backward half is refused where it would give wrong gradients") {
  CHECK_THROWS_WITH(
      rewrite(kResidual,
              "rule r(x, w):\n match exp(x) * w\n replace x\n backward g\n gradient x = g"),
      ContainsSubstring("the model needs the gradient of 'w'"));
  CHECK_THAT(
      rewrite(kResidual, "rule r(x):\n match exp(x) * _\n replace x\n backward g\n gradient x = g")
          .closest_miss(),
      ContainsSubstring("w needs a gradient, but the rule does not capture it"));

  std::string unnumbered = kResidual;
  unnumbered.erase(unnumbered.find(" seq 1", unnumbered.find("%de =")), 6);
  CHECK_THAT(rewrite(unnumbered, with_backward("exp(x) * w")).closest_miss(),
             ContainsSubstring("cannot be found in backward"));
}

TEST_CASE("a rule matches in backward only if it says so") {
  const std::string rule = "rule r(a, b):\n match a * b\n replace a / b\n";
  CHECK(rewrite(kResidual, rule).hits() == 1);
  CHECK(rewrite(kResidual, rule + " in backward").hits() == 3);
  CHECK(rewrite(kResidual, rule + " in forward, backward").hits() == 4);
}

TEST_CASE("random numbers are never drawn again for backward") {
  const std::string graph = R"(
      argument %x: f32[4]
      %r = aten.rand_like(%x)
      %y = aten.mul.Tensor(%x, %r)
      output %y
    backward:
      tangent %dy: f32[4] of 0
      %dx = aten.mul.Tensor(%dy, %r)
      gradient %x = %dx)";
  const std::string noisy = "rule r(x):\n match x * rand_like(x)\n replace ";
  CHECK(rewrite(graph, noisy + "x / randn_like(x)").hits() == 0);
  CHECK_THROWS_WITH(
      rewrite(graph, "op t::noisy(Tensor x) -> Tensor:\n -> x\n" + noisy + "t::noisy(x)"),
      ContainsSubstring("the random numbers of forward node r"));
  const std::string text =
      rewrite(graph, "rule r(x):\n n = rand_like(x)\n match x * n\n replace x / n.reciprocal()")
          .text;
  CHECK_THAT(text.substr(text.find("backward:")),
             ContainsSubstring("aten.mul.Tensor(%dy, %r)") && !ContainsSubstring("rand"));
}
