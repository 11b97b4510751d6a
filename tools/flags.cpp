#include "commands.h"
#include "ir/lexer.h"
#include "support/file_kinds.h"
#include "support/files.h"
#include "support/format.h"
#include "terminal.h"

namespace graphopt::cli {

bool parse(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
    return true;
  } catch (const CLI::Success& request) {
    app.exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    fail("{}\n  help: {} --help lists the options", error.what(), app.get_name());
  }
}

void add_repeatable(CLI::App& app, const char* name, const char* value,
                    std::vector<std::string>& list, const char* help) {
  app.add_option(name, list, fmt::format("{} (repeatable)", help))
      ->type_name(value)
      ->allow_extra_args(false);
}

void InputFlags::declare(CLI::App& app) {
  add_repeatable(app, "--shape", "INPUT=SIZES", shapes,
                 "Fix or name an input's sizes, as in 0=Nx3x224x224 or ids=8xS:i64");
  add_repeatable(app, "--rules", "FILE", rule_files, "Read the ops and rules in FILE");
  add_repeatable(app, "--plugin", "LIB.so", plugins, "Load ops, rules and passes");
}

std::vector<ShapeHint> InputFlags::hints() const {
  std::vector<ShapeHint> parsed;
  for (const std::string& shape : shapes) parsed.push_back(ShapeHint::parse(shape));
  return parsed;
}

std::optional<RuleSet> InputFlags::load_rules() const {
  if (plugins.empty() && rule_files.empty()) return std::nullopt;
  RuleSet rules;
  for (const std::string& plugin : plugins) {
    check_kind(plugin, kind_of_file(plugin), {FileKind::Library},
               {"a shared library, so graphopt cannot load the plugin",
                "--plugin takes a shared library"});
    rules.load_plugin(plugin);
  }
  for (const std::string& file : rule_files) {
    const std::string name = name_of_input(file);
    const std::string text = read_text_file(file);
    rules.parse(text, name);
    if (Lexer(text, name).at_end())
      report_warning(name, "the file is empty, or has only comments, so it adds no rules");
  }
  return rules;
}

}  // namespace graphopt::cli
