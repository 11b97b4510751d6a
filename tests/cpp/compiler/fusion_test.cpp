#include "graphopt/compile.h"
#include "harness.h"

using namespace graphopt;
using namespace graphopt::testing;

namespace {

Report plan(const std::string& text) {
  return compile(*graph_of("symbol b = 64 min 2\n" + text),
                 {.allow_fallback = false, .emit = Emit::Source})
      .report;
}

}  // namespace

TEST_CASE("views, gathers and pointwise ops make one kernel with several outputs") {
  const Report report = plan(R"(
    argument %table: f32[100, 32]
    argument %ids: i64[b, 8]
    argument %x: f32[32, 8, b]
    %rows = aten.embedding(%table, %ids)
    %turned = aten.permute(%x, [2, 1, 0])
    %sum = aten.add.Tensor(%rows, %turned)
    %flat = aten.view(%sum, [-1, 32])
    %y = aten.tanh(%flat)
    %z = aten.exp(%sum)
    output %y
    output %z)");
  CHECK(report.forward_kernels == 1);
  CHECK(report.arena_bytes == 0);
}

TEST_CASE("a residual, a norm and an activation are one kernel") {
  const Report report = plan(R"(
    argument %x: f32[b, 16, 256]
    argument %r: f32[16*b, 256]
    argument %w: f32[256]
    %shaped = aten.view(%r, [b, 16, 256])
    %h = aten.add.Tensor(%x, %shaped)
    %n, %mean, %rstd = aten.native_layer_norm(%h, [256], %w, %w, 1e-05)
    %y = aten.gelu(%n)
    output %y)");
  CHECK(report.forward_kernels == 1);
  CHECK(report.arena_bytes == 0);
}

TEST_CASE("a norm's three gradients take one pass") {
  const Report report = plan(R"(
    argument %g: f32[b, 256]
    argument %x: f32[b, 256]
    argument %w: f32[256]
    argument %mean: f32[b, 1]
    argument %rstd: f32[b, 1]
    %dx, %dw, %db = aten.native_layer_norm_backward(%g, %x, [256], %mean, %rstd, %w, %w, [True, True, True])
    output %dx
    output %dw
    output %db)");
  CHECK(report.forward_kernels == 1);
}

TEST_CASE("equal sizes are no reason to fuse") {
  CHECK(plan(R"(
    argument %x: f32[b, b]
    %sums = aten.sum.dim_IntList(%x, [1])
    %y = aten.sub.Tensor(%x, %sums)
    output %y)")
            .forward_kernels == 2);
}

TEST_CASE("layers share their kernels, and results reuse dead memory") {
  std::string text = "argument %h0: f32[256, 256]\n";
  for (int i = 0; i < 6; ++i) {
    const std::string from = "%h" + std::to_string(i);
    text += from + "p = aten.mm(" + from + ", %h0)\n%h" + std::to_string(i + 1) + " = aten.tanh(" +
            from + "p)\n";
  }
  const Report report = plan(text + "output %h6");
  CHECK(report.forward_kernels == 6);
  CHECK(report.distinct_kernels == 1);
  CHECK(report.routines.at("matmul") == 6);
  CHECK(report.arena_bytes == 2 * 256 * 256 * 4);
}

TEST_CASE("a convolution absorbs its padding, and hands on its layout") {
  const Report report = plan(R"(
    argument %x: f32[b, 8, 10, 10]{800, 1, 80, 8}
    argument %w: f32[8, 8, 3, 3]
    %padded = aten.constant_pad_nd(%x, [0, 1, 0, 1])
    %h = aten.convolution(%padded, %w, None, [2], [0], [1], False, [0], 1)
    %y = aten.convolution(%h, %w, None, [1], [1], [1], False, [0], 1)
    output %y)");
  CHECK(report.forward_kernels == 0);
}

TEST_CASE("a very deep graph needs no deep recursion") {
  std::string text = "argument %v0: f32[4, 4]\n";
  constexpr int kDepth = 6000;
  for (int i = 0; i < kDepth; ++i) {
    text += "%v" + std::to_string(i + 1) + (i < kDepth / 2 ? " = aten.t(%v" : " = aten.neg(%v") +
            std::to_string(i) + ")\n";
  }
  CHECK(plan(text + "output %v" + std::to_string(kDepth)).forward_kernels < kDepth / 100);
}

TEST_CASE("without fallback, the ops that need libtorch are listed") {
  CHECK_THROWS_AS(plan("argument %x: f32[4]\n%y: f32[4] = aten.lgamma(%x)\noutput %y"),
                  UnsupportedError);
  CHECK_THROWS_WITH(plan("argument %x: f32[4]\n%y: f32[4] = aten.lgamma(%x)\noutput %y"),
                    ContainsSubstring("forward node y (aten.lgamma)"));
}
