#include <fstream>
#include <regex>
#include <set>
#include <sstream>

#include "graphopt/json.h"
#include "graphopt/passes.h"
#include "harness.h"

using namespace graphopt;
using namespace graphopt::testing;

namespace {

// How many of two equal calls of a declared op are left after merging.
size_t calls_left(Graph& graph) {
  eliminate_common_subexpressions(graph);
  eliminate_dead_code(graph);
  return graph.nodes().size();
}

// libtorch has no such op, so whatever is known of it comes from this text.
std::unique_ptr<Graph> twice_declared(const std::string& name_space, const std::string& tags) {
  const std::string call = ": f32[4] = " + name_space + ".made_up(%x)\n";
  return graph_of("op \"" + name_space + "::made_up(Tensor self) -> Tensor\" " + tags +
                  "\nargument %x: f32[4]\nforward:\n%a" + call + "%b" + call +
                  "%c = aten.sub.Tensor(%a, %b)\noutput %c\n");
}

}  // namespace

TEST_CASE("an op's name has a namespace, a base name and an overload") {
  const auto ops = standard_ops();
  const Op& add = ops->get("aten.add.Tensor");
  CHECK(add.family() == "aten.add");
  CHECK(add.name_space() == "aten");
  CHECK(add.base_name() == "add");
  CHECK(add.overload() == "Tensor");
  CHECK(ops->get("graphopt.copy").overload() == "default");
  for (const char* name : {"aten::add", "aten.add", "aten::add.Scalar", "aten.add.default"})
    CHECK(op_family(name) == "aten.add");
}

TEST_CASE("an op from libtorch is random by its tag, and not by its name") {
  const auto ops = standard_ops();
  CHECK(ops->get("aten.poisson").traits.random);
  CHECK(ops->get("aten.randint").traits.random);
  // It has a "dropout_p", but draws from the seed that it is given.
  CHECK_FALSE(ops->get("aten._scaled_dot_product_flash_attention_backward").traits.random);
  CHECK_FALSE(ops->get("aten.cummax").traits.stateful);
  CHECK_FALSE(ops->get("aten.cumsum_").traits.random);
  CHECK(ops->get("aten.cumsum_").traits.stateful);
}

TEST_CASE("calls of a declared op are merged only if its tags say that it is not random") {
  constexpr size_t kMerged = 2;
  constexpr size_t kApart = 3;
  const std::vector<std::tuple<std::string, std::string, size_t>> cases = {
      {"aten", "tags []", kMerged},
      {"aten", R"(tags ["nondeterministic_seeded"])", kApart},
      {"aten", "", kApart},
      {"mylib", "tags []", kApart}};
  for (const auto& [name_space, tags, left] : cases) {
    INFO(name_space << " " << tags);
    const auto graph = twice_declared(name_space, tags);
    CHECK(calls_left(*graph_of(to_text(*graph))) == left);
    CHECK(calls_left(*parse_json(to_json(*graph), standard_ops())) == left);
    CHECK(calls_left(*graph) == left);
  }
}

TEST_CASE("docs/ir.md lists exactly the internal ops") {
  std::ostringstream page;
  page << std::ifstream(GRAPHOPT_DOCS "/ir.md").rdbuf();
  const std::string text = page.str();
  const size_t start = text.find("## Internal ops");
  REQUIRE(start != std::string::npos);
  const std::string section = text.substr(start, text.find("\n## ", start) - start);
  const std::regex mention(R"(`(graphopt\.\w+))");
  const std::set<std::string> documented(
      std::sregex_token_iterator(section.begin(), section.end(), mention, 1), {});

  // The rule engine adds this one to a graph's own table, when it first packs a value.
  std::set<std::string> defined = {"graphopt.pin"};
  const auto ops = standard_ops();
  for (const Op* op : ops->overloads("graphopt")) defined.emplace(op->family());
  CHECK(documented == defined);
}
