#include <iostream>

#include "commands.h"
#include "format/weights.h"
#include "graphopt/library.h"
#include "support/file_kinds.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt::cli {

void inspect_command(int argc, char** argv) {
  CLI::App app("Describes a graph or a compiled library, without running any of it.",
               "graphopt inspect");
  InputFlags input;
  std::string path;
  app.add_option("INPUT", path, "A compiled library, or a graph in any format")->required();
  input.declare(app);
  bool as_json = false;
  app.add_flag("--json", as_json, "Print JSON");
  if (!parse(app, argc, argv)) return;
  const std::optional<RuleSet> rules = input.load_rules();
  const std::string json = inspect(path, {input.hints()}, rules ? rules->ops() : standard_ops());
  std::cout << (as_json ? json : summarize_inspection(json));
}

void identify_command(int argc, char** argv) {
  CLI::App app("Says what a file is, if its first bytes tell.", "graphopt identify");
  std::string file;
  app.add_option("FILE", file)->required()->check(CLI::ExistingPath);
  bool wants_checksums = false;
  // For graphopt.export, which writes weights files too.
  app.add_flag("--checksums", wants_checksums)->group("");
  if (!parse(app, argc, argv)) return;
  if (wants_checksums) {
    for (const std::string& checksum : checksums_of(map_file(file).view))
      std::cout << checksum << '\n';
    return;
  }
  const auto [noun, help] = describe(kind_of_file(file));
  if (!noun.empty()) std::cout << noun << '\n';
  if (!help.empty()) std::cout << "  help: " << help << '\n';
}

void bundle_command(int argc, char** argv) {
  CLI::App app("Copies a compiled library and all that it needs into a folder that runs elsewhere.",
               "graphopt bundle");
  std::string library;
  std::string folder;
  std::vector<std::string> extras;
  app.add_option("LIBRARY", library, "What graphopt compiled")->required();
  app.add_option("-o,--output", folder, "The folder to make")->required()->type_name("FOLDER");
  add_repeatable(app, "--with", "LIB.so", extras, "Add a library, such as one with custom ops");
  if (!parse(app, argc, argv)) return;
  uintmax_t bytes = 0;
  const auto files = bundle(library, folder, {extras.begin(), extras.end()});
  for (const auto& file : files) bytes += is_symlink(file) ? 0 : file_size(file);
  std::cout << fmt::format("{} -> {}: {} files, {:.1f} MB\n", library, folder, files.size(),
                           static_cast<double>(bytes) / 1e6);
  if (inspect(library).find(R"("arch": "native")") != std::string::npos)
    std::cout << "  note: it needs a processor like this machine's; compile with --arch portable "
                 "for any other\n";
}

void ops_command(int argc, char** argv) {
  CLI::App app("Lists the built-in ops.", "graphopt ops");
  if (parse(app, argc, argv)) std::cout << list_ops();
}

}  // namespace graphopt::cli
