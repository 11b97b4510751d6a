#include "graphopt/error.h"
#include "rewriting.h"

namespace {

const std::string kGraph = "argument %x: f32[2, 4]\n %y = aten.exp(%x)\n output %y";

void check_refused(const std::string& rules, const std::string& message) {
  INFO(rules);
  CHECK_THROWS_AS(rewrite(kGraph, rules), graphopt::InputError);
  CHECK_THROWS_WITH(rewrite(kGraph, rules), ContainsSubstring(message));
}

}  // namespace

TEST_CASE("a rule replaces its pattern with a declared op") {
  const Rewritten result = rewrite(R"(
    argument %x: f32[2, 4]
    parameter %w: f32[4]
    %p = aten.pow.Tensor_Scalar(%x, 2)
    %m = aten.mean.dim(%p, [-1], True)
    %a = aten.add.Tensor(%m, 1e-06)
    %r = aten.rsqrt(%a)
    %n = aten.mul.Tensor(%x, %r)
    %y = aten.mul.Tensor(%w, %n)
    output %y)",
                                   R"(
    version 1
    op mylib::rms_norm(Tensor x, Tensor w, float eps) -> Tensor:
        x: [*rows, d], w: [d] -> x

    rule rms_norm(x, w, eps: Scalar):
        match   w * (x * rsqrt(mean(pow(x, 2), [-1], True) + eps))
        where   x.dtype == w.dtype
        replace mylib::rms_norm(x, w, eps))");
  CHECK(result.text == lines("%rms_norm = mylib.rms_norm(%x, %w, 1e-06)\n output %rms_norm"));
}

TEST_CASE("replacements read like model code") {
  const Rewritten result = rewrite(kGraph, R"(
    def gram(a, scale=1): return a @ a.mT * scale
    rule r(x: [n, d]):
        match exp(x)
        left, right = x.chunk(2, dim=-1)
        replace 1 - torch.cat([gram(left, scale=d ** -0.5),
                               right[:, ::1].view(n, d / 2)], 1))");
  CHECK(result.text == lines(R"(
    %split, %split_1 = aten.split.Tensor(%x, 2, -1)
    %transpose = aten.transpose.int(%split, -2, -1)
    %mm = aten.mm(%split, %transpose)
    %mul = aten.mul.Scalar(%mm, 0.5)
    %cat = aten.cat([%mul, %split_1], 1)
    %rsub = aten.rsub.Scalar(%cat, 1)
    output %rsub)"));
}

TEST_CASE("a shape function takes the first case that fits") {
  const std::string op = R"(
    op mylib::split(Tensor x, ScalarType dtype, int parts=2) -> (Tensor, Tensor):
        x: [n] -> [n], [n]
        x: [n, d] -> dtype[n, d / parts]{1, n}, int8[] where n > 1
    rule r(x):
        match exp(x)
  )";
  CHECK_THAT(compile_text(kGraph, op + "      replace mylib::split(x, float16)[0]").artifact,
             ContainsSubstring("%split: f16[2, 2]{1, 2}, %split_1: i8[] = mylib.split(%x, f16)"));
  const auto miss = [&](const char* call) {
    return rewrite(kGraph, op + "      replace " + call).closest_miss();
  };
  CHECK_THAT(miss("mylib::split(x, float16, 3)[0]"),
             ContainsSubstring("needs 4 to be a multiple of 3"));
  CHECK_THAT(miss("mylib::split(x[None:1], float16)[0]"), ContainsSubstring("is false: 1 > 1"));
}

TEST_CASE("errors give the file, the line and the column") {
  check_refused("rule r(x):\n  match exp(z)\n  replace x", "test.rules:2:13: 'z' is not defined");
  check_refused("rule r(x):\n  match exp(x\n  replace x", "test.rules:3:3: expected ')'");
  check_refused("rule r(x):\n  match x +\n  replace x",
                "test.rules:3:3: the line before this ends too early");
  check_refused("rule r(x):\n  match exp(x) x", "test.rules:2:16: expected the end of the line");
  check_refused("rule r(x):\n  match exp(x)",
                "test.rules:1:1: rule 'r' has neither 'replace' nor 'pack'");
  check_refused("rule r(x, y):\n  match exp(x)\n  replace y",
                "test.rules:1:11: 'y' is not in the pattern");
  check_refused("rule r(x):\n  match expp(x)\n  replace x",
                "test.rules:2:9: unknown op 'aten.expp'");
  check_refused("rule r(x):\n  match exp(x, 1)\n  replace x",
                "test.rules:2:9: the arguments do not fit aten.exp");
  check_refused("rule r(x):\n  match exp(x)\n  replace x @ x", "test.rules:3:13: ");
  check_refused("rule r(x):\n  match x\n  replace x", "test.rules:1:1: a pattern must call an op");
  check_refused("op a::f(Tensor x) -> Tensor:\n  y: [n] -> [n]",
                "test.rules:2:3: the op has no tensor named 'y'");
  check_refused("op aten::exp(Tensor x) -> Tensor", "test.rules:1:1: aten.exp.default is built in");
  check_refused("rule r(x):\n  match exp(x)\n  replace x\nrule r(x):\n  match log(x)\n  replace x",
                "test.rules:4:1: there is already a rule named 'r'");
  check_refused("rule r(x):\n  match " + std::string(100'000, '('), "nested more than");
  CHECK_THROWS_AS(rewrite(kGraph, "version 2"), graphopt::UnsupportedError);
}
