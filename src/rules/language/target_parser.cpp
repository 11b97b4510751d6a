// Reads a target file. docs/targets.md describes it.
#include <algorithm>

#include "graphopt/target.h"
#include "rules/language/blocks.h"
#include "rules/language/native_parser.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt::rules {
namespace {

class TargetParser {
 public:
  std::shared_ptr<const Target> run(std::string_view text, const std::string& file) {
    parse_blocks(text, file, *ops_, std::bind_front(&TargetParser::block, this));
    if (target_.name.empty()) {
      fail(
          "{}:1:1: the file has no line 'target NAME'{}\n  help: start with 'target NAME extends "
          "cpu'",
          file, Lexer(text, file).at_end() ? ": it is empty, or has only comments" : "");
    }
    for (const auto& [name, op] : ops_->own()) {
      if (!op.is_torch_builtin()) target_.ops.push_back(op);
    }
    // One declared op may refer to another, so the table lives as long as the target.
    const auto owner = std::make_shared<const std::pair<Target, std::shared_ptr<OpTable>>>(
        std::move(target_), ops_);
    return {owner, &owner->first};
  }

 private:
  void block(Lexer& lexer, const Functions& functions) {
    const Token head = lexer.peek();
    if (target_.name.empty()) {
      if (!lexer.accept("target")) lexer.fail_expecting("'target NAME'");
      target_.name = lexer.take(Token::Kind::Name, "the target's name");
      if (!lexer.accept("extends")) return;
      const bool is_gpu = lexer.accept("cuda");
      if (!is_gpu && !lexer.accept("cpu")) lexer.fail_expecting("'cpu' or 'cuda'");
      target_.base = is_gpu ? cuda_target() : cpu_target();
    } else if (lexer.accept("forbid")) {
      std::ranges::move(op_names(lexer), std::back_inserter(target_.forbidden));
    } else if (lexer.accept("native")) {
      // Each op has its own parameters, so the rest is read once for each.
      const std::vector<std::string> names = op_names(lexer);
      const Lexer rest = lexer;
      for (const std::string& name : names) {
        lexer = rest;
        target_.native.push_back(parse_native(lexer, functions, *ops_, name, head));
      }
    } else {
      lexer.fail_expecting("'native', 'forbid', 'op' or 'def'");
    }
  }

  std::vector<std::string> op_names(Lexer& lexer) {
    std::vector<std::string> names;
    for (bool more = true; more; more = lexer.accept(",")) {
      const Token token = lexer.peek();
      if (lexer.accept("*")) {
        names.emplace_back("*");
        continue;
      }
      std::string& name = names.emplace_back(lexer.take_qualified_name());
      if (is_name(name) || ops_->find("aten." + name) != nullptr) name.insert(0, "aten.");
      // As in a rule, these stand for the ops that a graph has in their place.
      for (const std::string op : {"softmax", "log_softmax"}) {
        if (canonical_op_name(name) == "aten." + op + ".default") name = "aten._" + op;
      }
      in_context([&] { return lexer.location(token); }, [&] { targets::check_name(name, *ops_); });
    }
    return names;
  }

  std::shared_ptr<OpTable> ops_ = standard_ops();
  Target target_;
};

}  // namespace
}  // namespace graphopt::rules

std::shared_ptr<const graphopt::Target> graphopt::parse_target(std::string_view text,
                                                               const std::string& file) {
  return rules::TargetParser().run(text, file);
}
