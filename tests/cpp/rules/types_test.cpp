// Rules that change types, and what backward saves.
#include "rewriting.h"

namespace {

const std::string kTanh = R"(
  symbol s = 4 min 2
  argument %x: f32[s, 6]
  %y = aten.tanh(%x) at "model.py:7" seq 0
  %d = aten.detach(%y) seq 0
  %z = aten.sum(%y) seq 1
  output %z
backward:
  tangent %dz: f32[] of 0
  %dy = aten.expand(%dz, [s, 6]) seq 1
  %dx = aten.tanh_backward(%dy, %d) at "model.py:7" seq 0
  gradient %x = %dx
)";

const std::string kFold = R"(
op mylib::fold(Tensor x) -> Tensor:
    x: [n, d] -> [n / 2, 2 * d]
op mylib::unfold(Tensor x) -> Tensor:
    x: [n, d] -> [2 * n, d / 2]
rule r(x):
    match y = tanh(x)
)";

}  // namespace

TEST_CASE("a value is packed in forward and unpacked in backward, under a guard") {
  const std::string text =
      compile_text(kTanh, kFold + "    pack p = mylib::fold(y)\n    unpack mylib::unfold(p)")
          .artifact;
  CHECK_THAT(text, ContainsSubstring("because \"mylib.fold needs s to be a multiple of 2\""));
  CHECK_THAT(text, ContainsSubstring("%fold: f32[s//2, 12] = mylib.fold(%y)") &&
                       ContainsSubstring("aten.sum(%y)"));
  CHECK_THAT(text.substr(text.find("backward:")),
             ContainsSubstring("mylib.unfold(%fold)") && !ContainsSubstring("%y"));
}

TEST_CASE("a new type flows through forward, and backward gets the old one back") {
  const Rewritten result =
      rewrite(kTanh, kFold + "    replace p = mylib::fold(y)\n    unpack mylib::unfold(p)");
  CHECK_THAT(result.text,
             ContainsSubstring("aten.sum(%fold)") && ContainsSubstring("mylib.unfold(%fold)"));
}

TEST_CASE("a write by strides gets its tensor in the layout that it was traced with") {
  const Rewritten result = rewrite(R"(
    argument %x: f32[4, 4]
    argument %row: f32[4]
    %y = aten.tanh(%x)
    %z = aten.as_strided_scatter(%y, %row, [4], [1], 0)
    output %z
  )",
                                   "rule r(x):\n    match tanh(x)\n    replace sin(x.t().clone("
                                   "memory_format=contiguous_format)).t()");
  CHECK_THAT(result.text, ContainsSubstring("aten.as_strided_scatter(%copy"));
}

TEST_CASE("a conflict names the rule, the node and both types") {
  for (const char* action : {"    pack mylib::fold(y)", "    replace mylib::fold(y)"}) {
    CHECK_THROWS_WITH(
        rewrite(kTanh, kFold + action),
        ContainsSubstring("rule 'r' changed y to f32[s//2, 12]") &&
            ContainsSubstring(
                "backward node dx (aten.tanh_backward, model.py:7) needs f32[s, 6]") &&
            ContainsSubstring("help: give the rule an 'unpack' step"));
  }
  CHECK_THROWS_WITH(rewrite(kTanh, "rule r(y):\n match z = sum(y)\n replace z.half()"),
                    ContainsSubstring("output 0, whose gradient backward takes, must stay f32[]"));
}

TEST_CASE("a view that new strides make illegal becomes a copy") {
  const Rewritten result = rewrite(
      "argument %x: f32[2, 3]\n %e = aten.exp(%x) %v = aten.view(%e, [6]) %y = aten.neg(%v) output "
      "%y",
      "rule r(x):\n match e = exp(x)\n replace e.T.contiguous().T");
  CHECK_THAT(result.text,
             ContainsSubstring(
                 "%copy = graphopt.copy(%t_1, f32, [2, 3], [3, 1])\n%v = aten.view(%copy, [6])"));
}

TEST_CASE("a group applies whole or not at all") {
  const std::string rules = R"(
    group narrow:
        rule enter(x):
            match exp(x)
            replace exp2(x * 1.4426950408889634).half()
        rule leave(x, w):
            match x @ w
            replace mv(x.float(), w[:, 0:1].view(-1)).view(-1, 1))";
  const std::string start =
      "argument %x: f32[2, 3]\n argument %w: f32[3, 1]\n %e = aten.exp(%x) %r = aten.relu(%e)";
  const Rewritten both = rewrite(start + "%y = aten.mm(%r, %w) output %y", rules);
  CHECK((both.rules[0].hits == 1 && both.rules[1].hits == 1));
  CHECK_THAT(both.text, ContainsSubstring("aten._to_copy(%r, dtype=f32)"));
  CHECK(rewrite(start + "output %r", rules).hits() == 0);
  CHECK_THROWS_WITH(rewrite(start + "%y = aten.mm(%r, %w) output %y",
                            "rule r(x):\n match e = exp(x)\n replace e.half()"),
                    ContainsSubstring("which makes r f16[2, 3]") &&
                        ContainsSubstring("forward node y (aten.mm) needs f32[2, 3]"));
}

namespace {

const std::string kProducts = R"(
  argument %x: f32[64, 16]
  parameter %w: f32[16, 16]
  %a = aten.mm(%x, %w)
  %t = aten.t(%a)
  %b = aten.mm(%t, %x)
  %r = aten.rand_like(%b)
  %y = aten.mul.Tensor(%b, %r)
  output %y
backward:
  tangent %dy: f32[16, 16] of 0
  %db = aten.mul.Tensor(%dy, %r)
  %dx = aten.mm(%a, %db)
  gradient %x = %dx
)";

}  // namespace

TEST_CASE("saved tensors are selected by size, and packed into several") {
  const std::string rules = R"(
    rule r(x):
        match saved(x)
        where x.dtype == float32 and x.numel() > 256
        scale = x.abs().amax(-1, True) / 127
        pack q, s = (x / scale).round().to(int8), scale
        unpack q * s)";
  CHECK(compile_text(kProducts, "").report.saved_bytes == 4096 + 1024);
  const graphopt::Report report = compile_text(kProducts, rules).report;
  CHECK(report.rules[0].hits == 1);
  CHECK(report.saved_bytes == 1024 + 256 + 1024);
}

TEST_CASE("a memory budget recomputes products, but never random numbers") {
  const graphopt::Compilation result = compile_text(kProducts, "", {.memory_budget = 0});
  CHECK(result.report.saved_bytes == 1024);
  CHECK_THAT(result.artifact.substr(result.artifact.find("backward:")),
             ContainsSubstring("aten.mm(%x, %w)") && !ContainsSubstring("rand_like"));
}
