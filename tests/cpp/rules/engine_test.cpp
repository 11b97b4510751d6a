#include "graphopt/builder.h"
#include "graphopt/error.h"
#include "rewriting.h"

using namespace graphopt;

TEST_CASE("rules apply to each other's results") {
  const Rewritten result = rewrite(R"(
    argument %x: f32[4]
    %a = aten.neg(%x)  %b = aten.abs(%a)  %c = aten.abs(%b)  %d = aten.abs(%c)
    output %d)",
                                   R"(
    rule twice(x):
        match abs(abs(x))
        replace abs(x)
    rule negated(x):
        match abs(-x)
        replace abs(x))");
  CHECK(result.text == lines("%abs = aten.abs(%x)\n output %abs"));
}

TEST_CASE("a rule finds what a later one makes some steps before its last op") {
  const Rewritten result = rewrite(R"(
    argument %x: f32[4]
    %a = aten.neg(%x)  %v = aten.view(%a, [4])  %b = aten.exp(%v)  %c = aten.log(%b)
    output %c)",
                                   R"(
    rule first(x):
        match log(exp(abs(x)))
        replace sqrt(x * x)
    rule second(x):
        match -x
        replace abs(x))");
  CHECK(result.hits() == 1);
}

TEST_CASE("rules that loop are stopped and named") {
  const std::string graph = "argument %x: f32[4]\n %y = aten.sin(%x)\n output %y";
  CHECK_THROWS_WITH(
      rewrite(graph,
              "rule there(x):\n match sin(x)\n replace cos(x)\nrule back(x):\n match cos(x)\n "
              "replace sin(x)"),
      ContainsSubstring("'back' (test.rules:4:1) and 'there' (test.rules:1:1) keep matching"));
  CHECK_THROWS_WITH(rewrite(graph, "rule grow(x):\n match sin(x)\n replace sin(sin(x))"),
                    ContainsSubstring("'grow'"));
}

TEST_CASE("a value that is used outside the match stays") {
  const Rewritten result = rewrite(R"(
    argument %x: f32[4]
    %e = aten.exp(%x)  %y = aten.sub.Tensor(%e, 1)
    output %e  output %y)",
                                   "rule r(x):\n match exp(x) - 1\n replace expm1(x)");
  CHECK(result.text ==
        lines("%e = aten.exp(%x)\n %expm1 = aten.expm1(%x)\n output %e\n output %expm1"));
}

TEST_CASE("several outputs are replaced together, unless that makes a cycle") {
  const std::string rules = R"(
    rule r(x, a, b):
        match x @ a, x @ b
        replace (x @ cat([a, b], 1)).chunk(2, 1))";
  const std::string start =
      "argument %x: f32[4, 4]\n argument %w: f32[4, 4]\n %p = aten.mm(%x, %w) %e = aten.exp(%p)";
  CHECK(rewrite(
            start + "%v = aten.neg(%w) %q = aten.mm(%x, %v) %y = aten.add.Tensor(%e, %q) output %y",
            rules)
            .text == lines(R"(
    %v = aten.neg(%w)
    %cat = aten.cat([%v, %w], 1)
    %mm = aten.mm(%x, %cat)
    %split, %split_1 = aten.split.Tensor(%mm, 4, 1)
    %e = aten.exp(%split_1)
    %y = aten.add.Tensor(%e, %split)
    output %y)"));
  CHECK_THAT(rewrite(start + "%q = aten.mm(%x, %e) output %q", rules).closest_miss(),
             ContainsSubstring("would make a cycle"));
}

TEST_CASE("an output keeps its strides and its own storage") {
  const std::string graph =
      "argument %x: f32[2, 3]\n %a = aten.neg(%x) %y = aten.neg(%a)\n output %y";
  CHECK(rewrite(graph, "rule r(x):\n match --x\n replace x").text ==
        lines("%copy = graphopt.copy(%x, f32, [2, 3], [3, 1])\n output %copy"));
  CHECK_THAT(rewrite(graph, "rule r(x):\n match --x\n replace x.T.contiguous().T").text,
             ContainsSubstring("graphopt.copy(%t_1, f32, [2, 3], [3, 1])"));
}

TEST_CASE("modules are selected by class or by path, and each call is a region") {
  const std::string graph = R"(
    module 0 "" "net.Net"
    module 1 "layers.0.gate" "net.Gate" in 0
    module 2 "layers.0.gate.act" "torch.nn.Sigmoid" in 1
    module 3 "layers.0.gate" "net.Gate" in 0
    module 4 "head" "net.Gate" in 0
    parameter %w: f32[4] label "layers.0.gate.weight"
    parameter %v: f32[4] label "head.weight"
    argument %x: f32[4]
    %s = aten.sigmoid(%x) in 2
    %a = aten.mul.Tensor(%s, %w) in 1
    %b = aten.mul.Tensor(%a, %w) in 3
    %c = aten.mul.Tensor(%b, %v) in 4
    output %c)";
  const auto replace = [&](const std::string& place) {
    return rewrite(graph,
                   "rule r(x, w):\n match module(x, weight=w)\n in " + place + "\n replace x / w");
  };
  CHECK(replace("\"layers.*.gate\"").text == lines(R"(
    %div = aten.div.Tensor(%x, %w)
    %div_1 = aten.div.Tensor(%div, %w)
    %c = aten.mul.Tensor(%div_1, %v)
    output %c)"));
  CHECK(replace("class \"Gate\"").hits() == 3);
  CHECK(replace("\"layers.**\"").hits() == 2);
  CHECK(replace("\"layers.*\", class \"ate\"").hits() == 0);
  CHECK_THAT(replace("class \"Sigmoid\"").closest_miss(),
             ContainsSubstring("nothing for 'weight', and the graph does not record its arguments; "
                               "it takes (x: f32[4])"));
  CHECK(rewrite(graph, "rule r(a, b):\n match a * b\n in \"head\"\n replace a / b").hits() == 1);
}

TEST_CASE("a count other than the expected one fails, and says what came close") {
  const std::string graph = "argument %x: f32[4]\n %y = aten.mul.Tensor(%x, 3)\n output %y";
  const std::string rules = "rule r(x):\n match x * 2\n replace x + x";
  CHECK(compile_text(graph, rules, {.expect = {{"r", 0}}}).report.rules.at(0).misses.empty());
  CHECK_THROWS_AS(compile_text(graph, rules, {.expect = {{"r", 1}}}), CheckError);
  CHECK_THROWS_WITH(compile_text(graph, rules, {.expect = {{"r", 1}}}),
                    ContainsSubstring("is 3, but the pattern has 2"));
  CHECK_THROWS_AS(compile_text(graph, rules, {.explain = {"other"}}), InputError);
}

TEST_CASE("a pass may add nodes anywhere, and its new types flow") {
  RuleSet rules;
  rules.add_pass("halve", [](Graph& graph) {
    Node& first = *graph.nodes().front();
    Value* narrow =
        Builder(graph, Phase::Forward).call("aten.slice.Tensor", {first.args()[0], 0, 0, 2});
    graph.set_args(first, {narrow});
    return 1;
  });
  const Rewritten result =
      rewrite("argument %x: f32[4]\n %e = aten.exp(%x) %y = aten.neg(%e)\n output %y", rules);
  CHECK(result.hits() == 1);
  CHECK(result.text == lines("%slice = aten.slice.Tensor(%x, start=0, end=2)\n %e = "
                             "aten.exp(%slice)\n %y = aten.neg(%e)\n output %y"));
}
