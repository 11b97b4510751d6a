#include <charconv>
#include <chrono>
#include <iostream>

#include "commands.h"
#include "graphopt/compile.h"
#include "graphopt/text.h"
#include "support/files.h"
#include "support/format.h"
#include "terminal.h"

namespace graphopt::cli {
namespace {

namespace fs = std::filesystem;

struct Command {
  InputFlags input;
  std::string output;
  std::string depfile;
  std::string opset;
  std::string target = "cpu";
  std::vector<std::string> reports;
  std::vector<std::string> expectations;
  std::vector<std::string> budgets;
  std::vector<std::string> dumps;
  bool no_fallback = false;
  bool quiet = false;
  CompileOptions options;
};

std::shared_ptr<const Target> find_target(const std::string& name) {
  if (name == "cpu") return cpu_target();
  if (name == "cuda") return cuda_target();
  return load_target(name);
}

template <class Choice>
CLI::Option* add_choice(CLI::App& app, const char* name,
                        const std::map<std::string, Choice>& choices, Choice& chosen,
                        const char* help) {
  const auto choose = [choices, &chosen](const std::string& word) { chosen = choices.at(word); };
  return app.add_option_function<std::string>(name, choose, help)->check(CLI::IsMember(choices));
}

void declare_output(CLI::App& app, Command& command) {
  CompileOptions& options = command.options;
  app.add_option("-o,--output", command.output, "The file to write; - is standard output")
      ->required()
      ->type_name("OUT");
  add_choice(app, "--emit",
             {{"so", Emit::Library},
              {"json", Emit::Json},
              {"ir", Emit::Ir},
              {"dot", Emit::Dot},
              {"source", Emit::Source}},
             options.emit, "What to write; by default so");
  add_choice(app, "--opset",
             {{"whole", Opset::Whole},
              {"aten", Opset::Aten},
              {"core", Opset::Core},
              {"lowered", Opset::Lowered}},
             options.opset, "The ops of an emitted graph; by default aten")
      ->each([&](const std::string& name) { command.opset = name; });
  app.add_option("--target", command.target,
                 "What to compile for: cpu, cuda, or a target's file or plugin")
      ->type_name("cpu|cuda|FILE");
  const auto describe = [](const std::string& target) {
    throw CLI::CallForVersion(to_json(*find_target(target)), 0);
  };
  app.add_option_function<std::string>("--describe-target", describe,
                                       "Print the ops that a target lists, as JSON, and exit")
      ->type_name("cpu|cuda|FILE")
      ->trigger_on_parse();
  app.add_option("--arch", options.arch,
                 "As for g++ -march or nvcc -arch, or portable; by default this machine's")
      ->type_name("NAME");
  add_repeatable(app, "--keep", "OP", options.keep, "Never decompose OP");
  app.add_option("--memory-budget", options.memory_budget,
                 "Save at most this share of the usual bytes for backward, and recompute the rest")
      ->type_name("0..1");
  app.add_flag("--tf32-products", options.tf32_products,
               "Let a GPU round the operands of f32 products to TF32");
  app.add_flag("--tf32-convolutions", options.tf32_convolutions, "The same for convolutions");
  app.add_flag("--freeze", options.freeze,
               "For inference: fold and pack the weights once, not on each call");
}

void declare_checks(CLI::App& app, Command& command) {
  app.add_flag("--no-fallback", command.no_fallback, "Refuse to leave an ATen op to libtorch");
  add_repeatable(app, "--expect", "RULE=N", command.expectations,
                 "Fail unless RULE applies N times");
  add_repeatable(app, "--budget", "NAME=N", command.budgets,
                 "Fail if kernels, fallbacks, saved_bytes, arena_bytes or seconds exceed N");
  app.add_flag("--verify", command.options.verify,
               "Compare the library with the input graph, and name the rule that is at fault");
  add_repeatable(app, "--explain", "RULE", command.options.explain,
                 "Show where RULE came closest to matching");
  add_repeatable(app, "--report", "FILE.html|FILE.json", command.reports, "Write what was done");
  add_repeatable(app, "--dump-after", "PASS", command.dumps,
                 "Print the graph after PASS, or after all, on standard error");
  app.add_option("--depfile", command.depfile, "Write what OUT depends on, for make or ninja")
      ->type_name("FILE");
  app.add_flag("-q,--quiet", command.quiet, "Print no summary and no progress");
}

// "name=12" or "name=1.5MB"
std::pair<std::string, double> parse_setting(const std::string& text, const char* usage) {
  static const std::map<std::string, double, std::less<>> units = {
      {"", 1},     {"kB", 1e3},     {"KB", 1e3},     {"MB", 1e6},
      {"GB", 1e9}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}};
  const size_t equals = text.find('=');
  double amount = -1;
  const char* start = equals == std::string::npos ? "" : &text[equals + 1];
  const auto unit =
      units.find(std::from_chars(start, start + std::string_view(start).size(), amount).ptr);
  if (unit == units.end() || !(amount >= 0)) fail("{}, not '{}'", usage, text);
  return {text.substr(0, equals), amount * unit->second};
}

void read_checks(Command& command) {
  CompileOptions& options = command.options;
  for (const std::string& expectation : command.expectations) {
    const auto [rule, count] = parse_setting(expectation, "--expect takes RULE=N");
    if (count > 1e15 || count != static_cast<double>(static_cast<int64_t>(count)))
      fail("--expect takes RULE=N, not '{}'", expectation);
    options.expect[rule] = static_cast<int64_t>(count);
  }
  for (const std::string& budget : command.budgets)
    options.budgets.insert(
        parse_setting(budget, "--budget takes NAME=N, such as kernels=40 or arena_bytes=64MB"));
  for (const std::string& pass : command.dumps) {
    if (pass != "all" && std::ranges::count(pass_names(), pass) == 0)
      fail("there is no pass named '{}'\n  help: there are {}, and all", pass,
           fmt::join(pass_names(), ", "));
  }
  options.allow_fallback = !command.no_fallback;
}

void watch(Command& command) {
  CompileOptions& options = command.options;
  const auto is_page = [](const std::string& file) {
    return file.ends_with(".html") || file.ends_with(".htm");
  };
  options.wants_page = std::ranges::any_of(command.reports, is_page);
  options.on_report = [&command, is_page](const Report& report) {
    for (const std::string& file : command.reports)
      replace_file(file, is_page(file) ? report.page : to_json(report));
  };
  if (!command.quiet) options.on_progress = show_progress;
  options.after_pass = [&command](std::string_view pass, const Graph& graph) {
    if (std::ranges::count(command.dumps, pass) == 0 &&
        std::ranges::count(command.dumps, "all") == 0)
      return;
    clear_progress();
    std::cerr << "# after " << pass << '\n' << to_text(graph);
  };
}

std::vector<std::string> files_read(const Command& command) {
  std::vector<std::string> files = command.input.rule_files;
  files.insert(files.end(), command.input.plugins.begin(), command.input.plugins.end());
  files.insert(files.begin(), command.input.path);
  if (fs::path weights = command.input.path;
      weights.replace_extension(".safetensors") != command.input.path)
    files.push_back(weights);
  files.push_back(command.target);
  std::erase_if(files, [](const std::string& file) {
    std::error_code missing;
    return !fs::is_regular_file(file, missing);
  });
  return files;
}

void protect(const std::vector<std::string>& inputs, const Command& command) {
  std::vector<std::string> outputs = command.reports;
  outputs.insert(outputs.end(), {command.output, command.depfile});
  for (const std::string& output : outputs) {
    for (const std::string& input : inputs) {
      if (std::error_code missing; fs::equivalent(input, output, missing))
        fail("{} is both an input and the output", input);
    }
    if (!output.empty() && output != "-" && std::ranges::count(outputs, output) > 1)
      fail("two things would be written to {}", output);
  }
}

std::string for_make(const std::string& path) {
  std::string text;
  for (const char letter : path) {
    if (letter == ' ' || letter == '#') text += '\\';
    text.append(letter == '$' ? 2 : 1, letter);
  }
  return text;
}

void write_depfile(const Command& command, std::vector<std::string> inputs) {
  for (const char* own : {"libgraphopt.so", "libgraphopt_runtime.a"})
    inputs.push_back(library_directory() / own);
  std::string text = for_make(command.output) + ":";
  for (const std::string& input : inputs)
    text += " \\\n  " + for_make(fs::absolute(input).lexically_normal());
  replace_file(command.depfile, text + "\n");
}

void run(Command& command) {
  CompileOptions& options = command.options;
  if (!command.opset.empty() && (options.emit == Emit::Library || options.emit == Emit::Source))
    fail("--opset goes with --emit json, ir or dot");
  const auto start = std::chrono::steady_clock::now();
  const std::vector<std::string> inputs = files_read(command);
  protect(inputs, command);
  read_checks(command);
  options.shapes = command.input.hints();
  options.rules = command.input.load_rules();
  options.target = find_target(command.target);
  watch(command);
  const Report report = compile_file(command.input.path, command.output, options);
  clear_progress();
  if (!command.depfile.empty()) write_depfile(command, inputs);
  if (command.quiet && options.explain.empty()) return;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const bool is_taken = command.output == "-" || std::ranges::count(command.reports, "-") > 0;
  (is_taken ? std::cerr : std::cout)
      << fmt::format("{} -> {} in {:.2f} s\n{}", command.input.path, command.output,
                     elapsed.count(), summarize(report));
}

}  // namespace

void compile_command(int argc, char** argv) {
  CLI::App app("Compiles PyTorch's graphs, forward and backward together.", "graphopt");
  app.footer(
      "Other commands, each with its own --help:\n"
      "  graphopt inspect FILE              describes a graph or a compiled library\n"
      "  graphopt bundle LIB.so -o FOLDER   makes a folder that runs elsewhere\n"
      "  graphopt ops                       lists the built-in ops");
  app.set_version_flag("--version", fmt::format("graphopt {}", version()));
  Command command;
  command.input.declare(app,
                        "A graph as JSON or text, a .pt2 file or TorchScript; - is standard input");
  declare_output(app, command);
  declare_checks(app, command);
  if (parse(app, argc, argv)) run(command);
}

}  // namespace graphopt::cli
