// What a pattern sees through, and what it never ignores.
#include "rewriting.h"

namespace {

const std::string kInputs = R"(
  symbol s = 6 min 2
  argument %x: f32[2, s, 8]
  argument %h: bf16[2, s, 8]
  argument %n: i64[8]
  argument %a: f32[4, 8]
  argument %w: f32[8, 8]
  argument %b: f32[8]
)";

// A rule that is not explained passes over more nodes, and must find the same.
Rewritten explained_or_not(const std::string& graph, const std::string& rule) {
  Rewritten result = rewrite(graph, "rule r" + rule);
  CHECK(rewrite(graph, "rule unexplained" + rule).text == result.text);
  return result;
}

// The graph's output is %y. The replacement leaves a mark, and uses no capture.
Rewritten match(const std::string& nodes, const std::string& parameters, const std::string& pattern,
                const std::string& condition = "True") {
  return explained_or_not(kInputs + nodes + "\n output %y",
                          "(" + parameters + "):\n match y = " + pattern + "\n where " + condition +
                              "\n replace sign(y)");
}

}  // namespace

TEST_CASE("operands may come in either order only where that changes nothing") {
  CHECK(match("%e = aten.exp(%x) %y = aten.mul.Tensor(%b, %e)", "x, b", "exp(x) * b").hits() == 1);
  CHECK(match("%y = aten.mul.Scalar(%x, 2.0)", "x", "2 * x").hits() == 1);
  CHECK(match("%e = aten.exp(%x) %y = aten.sub.Tensor(%b, %e)", "x, b", "exp(x) - b").hits() == 0);
  CHECK(match("%y = aten.rsub.Scalar(%x, 1)", "x", "1 - x").hits() == 1);
  CHECK(match("%y = aten.rsub.Scalar(%x, 1)", "x", "x - 1").hits() == 0);
  CHECK(match("%r = aten.reciprocal(%x) %y = aten.mul.Tensor(%r, 3)", "x", "3 / x").hits() == 1);
}

TEST_CASE("arguments may be positional, named or left out, and dims counted from either end") {
  const std::string mean = "%y = aten.mean.dim(%x, [2, 0], True)";
  CHECK(match(mean, "x", "mean(x, [0, -1], True)").hits() == 1);
  CHECK(match(mean, "x", "x.mean(dim=(-3, 2), keepdim=True, dtype=None)").hits() == 1);
  CHECK(match(mean, "x", "x.mean([0, -1])").hits() == 0);
  CHECK(match(mean, "x", "x.mean(-1, True)").hits() == 0);
  const std::string widened = "%y = aten.select_backward(%a, [4, 3, 8], 1, 0)";
  CHECK(match(widened, "x", "select_backward(x, _, -2, 0)").hits() == 1);
  CHECK(match(widened, "x", "select_backward(x, _, -1, 0)").hits() == 0);
  CHECK(match("%y = aten._softmax(%x, 2, False)", "x, d: int", "x.softmax(d)", "d == -1").hits() ==
        1);
}

TEST_CASE("a scale, an alpha or a number's kind is never ignored") {
  CHECK(match("%y = aten.add.Tensor(%x, %b, alpha=2)", "x, b", "x + b").hits() == 0);
  CHECK(match("%y = aten.add.Tensor(%x, %b, alpha=2)", "x, b: [8]", "add(x, b, alpha=2)").hits() ==
        1);
  CHECK(match("%y = aten.add.Tensor(%x, %b, alpha=2)", "x, b: [8]", "add(b, x, alpha=2)").hits() ==
        0);
  CHECK(match("%y = aten.mul.Tensor(%x, 0.125)", "x", "x * 0.12").hits() == 0);
  CHECK(match("%y = aten.mul.Tensor(%n, 2.0)", "n", "n * 2").hits() == 0);
  CHECK(match("%y = aten.gelu(%x, approximate='tanh')", "x", "gelu(x)").hits() == 0);
  CHECK(match("%y = aten.addmm(%b, %a, %w, beta=2)", "a, w, b", "a @ w + b").hits() == 0);
}

TEST_CASE("copies and views that change nothing are seen through") {
  CHECK(match(R"(%e = aten.exp(%x)  %d = aten.detach(%e)  %c = aten.clone(%d)
                 %v = aten.view(%c, [2*s, 8])  %u = aten._unsafe_view(%v, [2, s, 8])
                 %t = aten.transpose.int(%u, 0, 1)  %p = aten.permute(%t, [1, 0, 2])
                 %y = aten.log(%p))",
              "x", "log(exp(x))")
            .hits() == 1);
  CHECK(match("%e = aten.exp(%w) %t = aten.t(%e) %y = aten.log(%t)", "x", "log(exp(x))").hits() ==
        0);
  CHECK(match("%e = aten.exp(%a) %v = aten.view(%e, [8, 4]) %y = aten.log(%v)", "x", "log(exp(x))")
            .hits() == 0);
}

TEST_CASE("a cast that rounds is seen, and to() may do nothing") {
  const std::string rounded = R"(%e = aten.exp(%x)  %l = aten._to_copy(%e, dtype=bf16)
                                 %f = aten._to_copy(%l, dtype=f32)  %y = aten.log(%f))";
  CHECK(match(rounded, "x", "log(exp(x))").hits() == 0);
  CHECK(match(rounded, "x", "log(exp(x).float())").hits() == 0);
  CHECK(match(rounded, "x", "log(exp(x).to(float16).float())").hits() == 0);
  CHECK(match(rounded, "x, t: DType", "log(exp(x).to(t).float())", "t == bfloat16").hits() == 1);
  CHECK(match("%e = aten.exp(%x) %y = aten.log(%e)", "x", "log(exp(x).to(x.dtype))").hits() == 1);
  CHECK(match("%f = aten._to_copy(%h, dtype=f32) %y = aten._softmax(%f, -1, False)", "x: bf16",
              "F.softmax(x, dim=-1, dtype=torch.float32)")
            .hits() == 1);
}

TEST_CASE("reshapes and permutations compare by what they amount to") {
  CHECK(match("%v = aten.view(%x, [-1, 8]) %u = aten.view(%v, [2, s, 2, 4]) %y = aten.exp(%u)",
              "x: [b, s, d], n: int", "exp(x.reshape(b, s, n, d / n))", "n == 2")
            .hits() == 1);
  const std::string permuted =
      "%t = aten.transpose.int(%x, 0, 1) %u = aten.transpose.int(%t, 1, 2) %y = aten.exp(%u)";
  CHECK(match(permuted, "x: [2, _, 8]", "exp(x.permute(1, 2, 0))").hits() == 1);
  CHECK(match(permuted, "x", "exp(x.permute(2, 0, 1))").hits() == 0);
  CHECK(match("%t = aten.permute(%w, [1, 0]) %y = aten.exp(%t)", "x", "exp(x.T)").hits() == 1);
}

TEST_CASE("a split matches slices, and slices a split") {
  const std::string split = "%l, %r = aten.split.Tensor(%x, 4, -1) %y = aten.sub.Tensor(%l, %r)";
  const std::string slices = R"(%l = aten.slice.Tensor(%x, 2, 0, 4)
      %r = aten.slice.Tensor(%x, 2, 4, 9223372036854775807)  %y = aten.sub.Tensor(%l, %r))";
  for (const std::string& graph : {split, slices}) {
    CHECK(match(graph, "x, h: int", "x[..., :h] - x[..., h:]").hits() == 1);
    CHECK(match(graph, "x", "x.chunk(2, -1)[0] - x.split([4, 4], dim=2)[1]").hits() == 1);
    CHECK(match(graph, "x", "x[..., :-4] - x[:, :, -4:]").hits() == 1);
    CHECK(match(graph, "x", "x[..., 4:] - x[..., :4]").hits() == 0);
    CHECK(match(graph, "x", "x.chunk(2, 1)[0] - x.chunk(2, 1)[1]").hits() == 0);
  }
}

TEST_CASE("a product is seen through the views that PyTorch puts around it") {
  const std::string start = "%t = aten.t(%w) %v = aten.view(%x, [2*s, 8])";
  const std::string fused = start + "%m = aten.addmm(%b, %v, %t) %y = aten.view(%m, [2, s, 8])";
  const std::string plain = start + "%m = aten.mm(%v, %t) %y = aten._unsafe_view(%m, [2, s, 8])";
  const std::string apart =
      start + "%m = aten.mm(%v, %t) %u = aten.view(%m, [2, s, 8]) %y = aten.add.Tensor(%b, %u)";
  for (const std::string& graph : {fused, apart})
    CHECK(match(graph, "x: [2, _, 8], w, b", "linear(x, w, b)").hits() == 1);
  CHECK(match(plain, "x, w, b", "linear(x, w, b)").hits() == 0);
  CHECK(match(plain, "x, w, b: Tensor?", "linear(x, w, b)", "b == None and x.ndim == 3").hits() ==
        1);
  CHECK(match(fused, "x, w", "x @ w.T").hits() == 0);
  CHECK(match("%m = aten.mm(%a, %w) %y = aten.add.Tensor(%m, %b)", "a, w, b", "addmm(b, a, w)")
            .hits() == 1);
}

TEST_CASE("a name stands for one tensor, however often the graph computes it") {
  const std::string casts = "%p = aten._to_copy(%h, dtype=f32) %q = aten._to_copy(%h, dtype=f32)";
  CHECK(match(casts + "%e = aten.exp(%p) %y = aten.div.Tensor(%e, %q)", "x", "exp(x) / x").hits() ==
        1);
  CHECK(match(casts + "%e = aten.exp(%p) %y = aten.div.Tensor(%e, %x)", "x", "exp(x) / x").hits() ==
        0);
  CHECK(match("%p = aten.rand_like(%x) %q = aten.rand_like(%x) %y = aten.sub.Tensor(%p, %q)", "x",
              "x - x")
            .hits() == 0);
}

TEST_CASE("named sizes agree across operands, and alternatives are tried in turn") {
  const std::string product = "%y = aten.mul.Tensor(%x, %b)";
  CHECK(
      match(product, "x: f32[*rows, d], b: [d]", "x * b", "len(rows) == 2 and d % 4 == 0").hits() ==
      1);
  CHECK(match(product, "x: [d, ...], b: [d]", "x * b").hits() == 0);
  CHECK(match(product, "x: [2, 6, 8], b", "x * b").hits() == 0);
  CHECK(match("%y = aten.mul.Tensor(%x, %x)", "x", "either(x ** 2, x * x)").hits() == 1);
  CHECK(match("%y = aten.mul.Tensor(%x, 3)", "x", "x * either(2, 3)").hits() == 1);
  CHECK(match("%y = aten.mul.Tensor(%x, 4)", "x", "x * either(2, 3)").hits() == 0);
}

TEST_CASE("a miss names the node, its source line and the first difference") {
  const Rewritten result = match(R"(%e = aten.exp(%x)
                                    %m = aten.mean.dim(%e, [1], True) at "model.py:41"
                                    %y = aten.rsqrt(%m))",
                                 "x", "rsqrt(exp(x).mean(-1, True))");
  CHECK_THAT(result.closest_miss(),
             ContainsSubstring("dim of forward node m (aten.mean.dim, model.py:41) is [1], "
                               "but the pattern has -1 (test.rules:2:"));
  CHECK_THAT(match("%y = aten.exp(%h)", "x", "exp(x)", "x.dtype == float32").closest_miss(),
             ContainsSubstring("is false: bf16 == f32"));
  CHECK_THAT(match("%y = aten.exp(%h)", "x", "log(x)").closest_miss(),
             ContainsSubstring("no node has the op"));
}
