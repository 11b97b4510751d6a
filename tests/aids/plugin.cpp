// A plugin with all that one may hold: a kernel, an op that decomposes, and rules that use both.
#include <ATen/ops/silu.h>
#include <torch/library.h>

#include "graphopt/builder.h"
#include "graphopt/rules.h"

TORCH_LIBRARY(test_plugin, library) {
  library.def("swish(Tensor x) -> Tensor", [](const at::Tensor& x) { return at::silu(x); });
}

extern "C" void graphopt_plugin(graphopt::RuleSet& rules) {
  using namespace graphopt;
  rules.ops()->add({.schema = Schema::parse("test_plugin::twice(Tensor x) -> Tensor"),
                    .infer = [](const Call& call) -> Types {
                      return {contiguous_type(call.type("x").dtype, call.type("x").sizes)};
                    },
                    .decompose = [](Builder& builder, const Call& call) -> std::vector<Value*> {
                      return {builder.call("aten.add.Tensor", {call.arg("x"), call.arg("x")})};
                    }});
  rules.parse(R"(
    op test_plugin::swish(Tensor x) -> Tensor:
        -> x
    rule swish(x):
        match 2 * (x * sigmoid(x))
        replace test_plugin::twice(test_plugin::swish(x)))");
}
