#include <catch2/catch_test_macros.hpp>

#include "bridge/bridge.h"
#include "graphopt/op.h"

using namespace graphopt;

// An emitted graph leaves out defaults, and names what follows them.
TEST_CASE("the built-in ops have libtorch's parameters and defaults") {
  for (const Op* op : standard_ops()->overloads("aten")) {
    INFO(op->schema.text);
    const char* text = graphopt_torch_schema(op->name().c_str());
    REQUIRE(text != nullptr);
    const Schema theirs = Schema::parse(text);
    REQUIRE(theirs.parameters.size() == op->schema.parameters.size());
    for (size_t i = 0; i < theirs.parameters.size(); ++i) {
      const Parameter& ours = op->schema.parameters[i];
      const Parameter& expected = theirs.parameters[i];
      INFO(text);
      CHECK(ours.name == expected.name);
      CHECK(ours.is_keyword_only == expected.is_keyword_only);
      // libtorch prints a default dtype as its number.
      const bool is_dtype = ours.default_value && ours.default_value->is<DType>();
      CHECK((is_dtype || ours.default_value == expected.default_value));
    }
  }
}

TEST_CASE("a built-in op is random exactly if libtorch tags it so") {
  for (const Op* op : standard_ops()->overloads("aten")) {
    // Its tag is for dropout, which the CPU's kernel refuses.
    if (op->base_name() == "_scaled_dot_product_flash_attention_for_cpu") continue;
    // Attention's backward is tagged too, but only repeats the dropout of the seeds that it is
    // given.
    if (op->traits.derivative && op->schema.find("philox_seed")) continue;
    INFO(op->name());
    const char* tags = graphopt_torch_tags(op->name().c_str());
    REQUIRE(tags != nullptr);
    CHECK(op->traits.random == (std::string_view(tags) == "nondeterministic_seeded"));
  }
  CHECK(graphopt_torch_tags("aten.no_such_op") == nullptr);
}
