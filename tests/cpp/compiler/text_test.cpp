#include "graphopt/json.h"
#include "harness.h"

using namespace graphopt;
using namespace graphopt::testing;

namespace {

constexpr std::string_view kEverything = R"ir(symbol s = 8 min 2 max 64
guard s % 2 == 0 because "the model was captured for certain sizes"
op "mylib::f(Tensor?[] xs, str mode, Scalar z, float[] ys, Device d, ScalarType t) -> (Tensor, Tensor)"
keep "aten.gelu"
metadata "{\"k\":1}"
module 0 "" "Net" partial
module 1 "größe" "Layer" in 0 hooks attributes ("eps"=1e-05, "mode"="fast", "sizes"=[2, 3])
parameter %w: f32[4, s]{1, 4} label "layer.weight"
buffer %steps: i64[]
argument %n: int(s)
argument %x: f32[s]+(3) aliases %w
constant %c: f32[1] = "AACAPw=="
forward:
  %y: f32[4, s]{1, 4} = aten.add.Tensor(%w, %x, alpha=-0.0) in 1 at "model.py:7" seq 2
  %half: f32[4, s//2]{1, 8} = aten.slice.Tensor(%y, 1, end=s, step=2)
  %z: bf16[2]{5}, None = mylib.f([None, %c], "a\012\"b", complex(1.0, -inf), [nan, 1e-05, 1.0 / sqrt(float(s))], device("cpu"), bf16)
  %next: i64[] = aten.add.Tensor(%steps, 1) autograd off
  output %y
  output %x aliases %x
  mutate %steps = %next
  arguments 1 ("x"=%x, "pair"=[%y, None])
backward:
  tangent %dy: f32[4, s] of 0
  %dw: f32[4, s] = aten.mul.Tensor(%dy, %y)
  gradient %w = %dw
)ir";

std::string type_of(const std::string& text) {
  const auto graph = graph_of("symbol b = 4 min 2\nsymbol s = 6 min 2\n" + text);
  return to_string(graph->nodes().back()->result()->type());
}

}  // namespace

TEST_CASE("the text form round-trips") {
  const std::string printed = to_text(*graph_of(kEverything));
  CHECK(to_text(*graph_of(printed)) == printed);
  CHECK(printed == kEverything);
}

TEST_CASE("JSON and clones hold all that the text does") {
  const auto graph = graph_of(kEverything);
  const std::string json = to_json(*graph);
  const auto reread = parse_json(json, standard_ops());
  CHECK(to_text(*reread) == to_text(*graph));
  CHECK(to_json(*reread) == json);
  CHECK(to_text(*graph->clone()) == to_text(*graph));
}

TEST_CASE("a branch is a graph, and one that was stored as JSON in a string still opens") {
  const auto with_branches = [](const std::string& branch) {
    return graph_of("argument %p: bool[]\nargument %x: f32[4]\n%y = higher_order.cond(%p, " +
                    branch + ", " + branch + ", [%x])\noutput %y");
  };
  const auto graph = with_branches("graph {\nargument %a: f32[4]\n%b = aten.sin(%a)\noutput %b\n}");
  const std::string printed = to_text(*graph);
  CHECK_THAT(printed, ContainsSubstring("      %b: f32[4] = aten.sin(%a)\n"));
  CHECK(to_text(*graph_of(printed)) == printed);
  CHECK(to_text(*parse_json(to_json(*graph), standard_ops())) == printed);

  const std::string type = R"({\"dtype\":\"float32\",\"sizes\":[4],\"strides\":[1]})";
  const std::string stored =
      R"("{\"format\":\"graphopt\",\"version\":1,\"forward\":{\"inputs\":[{\"name\":\"a\",)"
      R"(\"type\":)" +
      type + R"(}],\"nodes\":[{\"op\":\"aten.sin.default\",\"args\":[\"%a\"],)" +
      R"(\"results\":[{\"name\":\"b\",\"type\":)" + type +
      R"(}]}],\"outputs\":[{\"value\":\"b\"}]}}")";
  CHECK(to_text(*with_branches(stored)) == printed);
}

TEST_CASE("inference gives eager's dtypes, sizes and strides") {
  CHECK(type_of("argument %x: f32[b, s, 64]\n%y = aten.view(%x, [-1, 4, 16])") ==
        "f32[b*s, 4, 16]");
  CHECK(type_of("argument %x: f32[b, s]\n%y = aten.slice.Tensor(%x, 1, 1, 9223372036854775807)") ==
        "f32[b, s - 1]{s, 1}+(1)");
  CHECK(type_of("argument %x: f32[b, 1]\n%y = aten.expand(%x, [3, -1, s])") ==
        "f32[3, b, s]{0, 1, 0}");
  CHECK(type_of("argument %x: i32[b, s]{1, b}\nargument %y: f64[]\n%z = aten.mul.Tensor(%x, %y)") ==
        "f64[b, s]{1, b}");
  CHECK(type_of("argument %x: bf16[b]\nargument %y: f64[]\n%z = aten.mul.Tensor(%x, %y)") ==
        "bf16[b]");
  CHECK(type_of("argument %x: bool[b, s]\n%y = aten.sum.dim_IntList(%x, [-1], True)") ==
        "i64[b, 1]");
  CHECK(type_of("argument %x: f32[b, 3, 2*s, 9]\nargument %w: f32[8, 3, 3, 3]\n"
                "%y = aten.convolution(%x, %w, None, [2], [1], [1], False, [0], 1)") ==
        "f32[b, 8, s, 5]");
  CHECK(type_of("argument %x: f32[5, 7]\n%y, %i = aten.topk(%x, 3)") == "f32[5, 3]");
}

TEST_CASE("what inference needs and cannot prove becomes a guard") {
  const auto graph =
      graph_of("symbol s = 6 min 2\nargument %x: f32[s]\n%y = aten.view(%x, [-1, 2])");
  REQUIRE(graph->guards().size() == 1);
  CHECK(to_string(graph->guards()[0].condition) == "2*(s//2) == s");
}

TEST_CASE("a bad graph is refused with its place") {
  const auto error = [](const std::string& text) -> std::string {
    try {
      graph_of("argument %x: f32[2, 3]\n" + text);
    } catch (const InputError& refusal) {
      return refusal.what();
    }
    return "accepted";
  };
  CHECK(error("%y = aten.neg(%z)") == "<text>:2:15: %z is not defined");
  CHECK(error("%x = aten.neg(%x)") == "<text>:2:1: %x is defined twice");
  CHECK_THAT(error("%y = aten.mm(%x, %x)"), ContainsSubstring("2:1: sizes [3] and [2] must agree"));
  CHECK_THAT(error("%y = aten.mm(%x)"), ContainsSubstring("not given its argument 'mat2'"));
  CHECK_THAT(error("%y = aten.amax(%x, [2])"), ContainsSubstring("dim 2 is out of range"));
  CHECK_THAT(error("%y: f32[3] = aten.neg(%x)"),
             ContainsSubstring("recorded as f32[3], but its arguments give f32[2, 3]"));
  CHECK_THAT(error("%t = aten.t(%x)\n%y = aten.view(%t, [6])"), ContainsSubstring("allow no view"));
  CHECK_THAT(error("output %x\nbackward:\ntangent %g: f32[2, 3] of 0\nforward:\n%y = aten.neg(%g)"),
             ContainsSubstring("forward uses 'g', which only backward has"));
  CHECK_THAT(error("output %x\nbackward:\ntangent %g: f32[6] of 0"),
             ContainsSubstring("takes its tangent 'g' as f32[6]"));
}

TEST_CASE("the verifier reruns inference") {
  const auto graph = graph_of("argument %x: f32[2]\n%y = aten.neg(%x)\noutput %y");
  graph->inputs()[0].value->set_type(contiguous_type(DType::F32, {3}));
  CHECK_THROWS_WITH(verify(*graph),
                    "forward node y (aten.neg): its type is f32[2], but its arguments give f32[3]");
}
