#include <malloc.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <chrono>
#include <exception>
#include <iostream>

#include "graphopt/compile.h"
#include "support/files.h"
#include "support/format.h"

namespace {

using graphopt::Emit;
using graphopt::ErrorKind;
using graphopt::Opset;

struct Command {
  std::string input;
  std::string output;
  std::string report;
  std::string opset;
  std::string target = "cpu";
  std::vector<std::string> shapes;
  std::vector<std::string> rule_files;
  std::vector<std::string> plugins;
  std::vector<std::string> expectations;
  bool no_fallback = false;
  bool quiet = false;
  graphopt::CompileOptions options;
};

std::shared_ptr<const graphopt::Target> find_target(const std::string& name) {
  if (name == "cpu") return graphopt::cpu_target();
  if (name == "cuda")
    graphopt::fail<graphopt::UnsupportedError>("this release generates no code for CUDA");
  return graphopt::load_target(name);
}

void declare_options(CLI::App& app, Command& command) {
  static const std::map<std::string, Emit> kinds = {
      {"so", Emit::Library}, {"json", Emit::Json}, {"ir", Emit::Ir}, {"source", Emit::Source}};
  app.set_version_flag("--version", fmt::format("graphopt {}", graphopt::version()));
  app.add_option("INPUT", command.input,
                 "A graph as JSON or text, a .pt2 file or TorchScript; - is standard input")
      ->required();
  app.add_option("-o,--output", command.output, "The file to write; - is standard output")
      ->required()
      ->type_name("OUT");
  const auto repeatable = [&](const char* name, const char* value, auto& list, const char* help) {
    app.add_option(name, list, fmt::format("{} (repeatable)", help))
        ->type_name(value)
        ->allow_extra_args(false);
  };
  repeatable("--shape", "INPUT=SIZES", command.shapes,
             "Fix or name an input's sizes, as in 0=Nx3x224x224 or ids=8xS:i64");
  repeatable("--rules", "FILE", command.rule_files, "Apply the rules in FILE");
  repeatable("--plugin", "LIB.so", command.plugins, "Load ops, rules and passes");
  repeatable("--expect", "RULE=N", command.expectations, "Fail unless RULE applies N times");
  repeatable("--explain", "RULE", command.options.explain,
             "Show where RULE came closest to matching");
  app.add_flag("--verify", command.options.verify,
               "Compare the library with the input graph, and name the rule that is at fault");
  app.add_option("--memory-budget", command.options.memory_budget,
                 "Save at most this share of the usual bytes for backward, and recompute the rest")
      ->type_name("0..1");
  repeatable("--keep", "OP", command.options.keep, "Never decompose OP");
  app.add_option("--target", command.target,
                 "What to compile for: cpu, or a target's file or plugin")
      ->type_name("cpu|FILE");
  app.add_option_function<std::string>(
         "--describe-target",
         [](const std::string& target) {
           throw CLI::CallForVersion(to_json(*find_target(target)), 0);
         },
         "Print the ops that a target lists, as JSON, and exit")
      ->type_name("cpu|FILE")
      ->trigger_on_parse();
  app.add_option("--arch", command.options.arch, "The CPU, as for g++ -march; by default this one")
      ->type_name("NAME");
  app.add_option_function<std::string>(
         "--emit", [&](const std::string& kind) { command.options.emit = kinds.at(kind); },
         "What to write; by default so")
      ->check(CLI::IsMember(kinds));
  static const std::map<std::string, Opset> opsets = {{"whole", Opset::Whole},
                                                      {"aten", Opset::Aten},
                                                      {"core", Opset::Core},
                                                      {"lowered", Opset::Lowered}};
  app.add_option("--opset", command.opset, "The ops of an emitted graph; by default aten")
      ->check(CLI::IsMember(opsets))
      ->each([&](const std::string& name) { command.options.opset = opsets.at(name); });
  app.add_flag("--freeze", command.options.freeze,
               "For inference: fold and pack the weights once, not on each call");
  app.add_flag("--no-fallback", command.no_fallback, "Refuse to leave an ATen op to libtorch");
  app.add_option("--report", command.report, "Write what was done as JSON")->type_name("FILE.json");
  app.add_flag("-q,--quiet", command.quiet, "Print no summary");
}

void load_rules(Command& command) {
  for (const std::string& expectation : command.expectations) {
    const size_t equals = expectation.find('=');
    const char* end = expectation.data() + expectation.size();
    int64_t count = -1;
    if (equals == std::string::npos ||
        std::from_chars(&expectation[equals + 1], end, count).ptr != end || count < 0) {
      graphopt::fail("--expect takes RULE=N, not '{}'", expectation);
    }
    command.options.expect[expectation.substr(0, equals)] = count;
  }
  if (command.plugins.empty() && command.rule_files.empty()) return;
  graphopt::RuleSet& rules = command.options.rules.emplace();
  for (const std::string& plugin : command.plugins) rules.load_plugin(plugin);
  for (const std::string& file : command.rule_files) {
    std::error_code missing;
    if (std::filesystem::equivalent(file, command.output, missing)) {
      graphopt::fail("{} is both a rule file and the output", file);
    }
    rules.read(file);
  }
}

void run(Command& command) {
  if (command.report.ends_with(".html"))
    graphopt::fail<graphopt::UnsupportedError>("reports are written only as JSON");
  std::error_code missing;
  if (std::filesystem::equivalent(command.input, command.output, missing)) {
    graphopt::fail("{} is both the input and the output", command.input);
  }
  if (std::filesystem::equivalent(command.target, command.output, missing)) {
    graphopt::fail("{} is both the target and the output", command.target);
  }
  const auto start = std::chrono::steady_clock::now();
  const bool emits_graph = command.options.emit == Emit::Json || command.options.emit == Emit::Ir;
  if (!command.opset.empty() && !emits_graph)
    graphopt::fail("--opset goes with --emit json or --emit ir");
  for (const std::string& shape : command.shapes)
    command.options.shapes.push_back(graphopt::ShapeHint::parse(shape));
  load_rules(command);
  command.options.target = find_target(command.target);
  command.options.allow_fallback = !command.no_fallback;
  const graphopt::Report report =
      graphopt::compile_file(command.input, command.output, command.options);
  if (!command.report.empty()) graphopt::replace_file(command.report, to_json(report));
  if (command.quiet && command.options.explain.empty()) return;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  (command.output == "-" || command.report == "-" ? std::cerr : std::cout)
      << fmt::format("{} -> {} in {:.2f} s\n{}", command.input, command.output, elapsed.count(),
                     summarize(report));
}

int report_failure(ErrorKind kind, std::string_view message) {
  std::cerr << "error: " << message << '\n';
  if (kind == ErrorKind::Internal)
    std::cerr << "  note: this is a bug in graphopt; please report it with the input\n";
  return static_cast<int>(kind);
}

}  // namespace

int main(int argc, char** argv) try {
#ifdef M_MXFAST
  mallopt(M_MXFAST, 0);  // Merging the fast bins would take a tenth of the time on a large graph.
#endif
  CLI::App app("Compiles the forward and backward graphs that graphopt.export writes.", "graphopt");
  Command command;
  declare_options(app, command);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    graphopt::fail("{}\n  help: graphopt --help lists the options", error.what());
  }
  run(command);
  return 0;
} catch (const graphopt::Error& error) {
  return report_failure(error.kind(), error.what());
} catch (const std::bad_alloc&) {
  return report_failure(ErrorKind::System, "out of memory");
} catch (const std::exception& error) {
  return report_failure(ErrorKind::Internal, error.what());
}
