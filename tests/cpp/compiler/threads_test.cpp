#include <future>

#include "graphopt/compile.h"
#include "harness.h"

using namespace graphopt;

TEST_CASE("threads compile at once, to the bytes that one thread gives") {
  const auto build = [](int variant) {
    CompileOptions options{.emit = variant % 4 == 0 ? Emit::Library : Emit::Source};
    options.rules.emplace().parse("rule r(x):\n  match tanh(x)\n  replace sigmoid(x * 2) * 2 - 1");
    const std::string text = "symbol n = 8 min 2\nargument %x: f32[n, " +
                             std::to_string(16 + variant) +
                             "]\n%t = aten.tanh(%x)\n%y = aten._softmax(%t, 1, False)\noutput %y";
    return compile(*parse_text(text, options.rules->ops()), options).artifact;
  };
  constexpr int kThreads = 8;
  std::vector<std::future<std::string>> results;
  results.reserve(kThreads);
  for (int variant = 0; variant < kThreads; ++variant)
    results.push_back(std::async(std::launch::async, build, variant));
  for (int variant = 0; variant < kThreads; ++variant)
    CHECK((results[variant].get() == build(variant)));
}
