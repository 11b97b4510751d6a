#include "rewriting.h"

#include <algorithm>
#include <sstream>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "graphopt/text.h"
#include "rules/engine.h"

using namespace graphopt;

std::string lines(const std::string& text) {
  std::string result;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream >> std::ws, line);) result += line + "\n";
  return result;
}

Rewritten rewrite(const std::string& graph, const RuleSet& rules) {
  const auto parsed = parse_text(graph, rules.ops());
  const bool explains =
      std::ranges::count(rules::Book::of(rules).entries, "r", &rules::Entry::name) > 0;
  rules::Engine engine(*parsed, rules, std::vector<std::string>(explains ? 1 : 0, "r"));
  engine.rewrite();
  verify(*parsed);
  remove_identities(*parsed);
  eliminate_dead_code(*parsed);
  const std::string text = to_text(*parsed, {.types = false, .origins = false});
  return {lines(text.substr(text.find("forward:") + std::string_view("forward:").size())),
          engine.reports()};
}

Rewritten rewrite(const std::string& graph, const std::string& rules) {
  RuleSet set;
  set.parse(rules, "test.rules");
  return rewrite(graph, set);
}

Compilation compile_text(const std::string& graph, const std::string& rules,
                         CompileOptions options) {
  options.emit = Emit::Ir;
  options.rules.emplace().parse(rules, "test.rules");
  return compile(*parse_text(graph, options.rules->ops()), options);
}
