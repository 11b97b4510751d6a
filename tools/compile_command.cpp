#include <charconv>
#include <chrono>
#include <iostream>

#include "commands.h"
#include "driver/entry_points.h"
#include "driver/file_job.h"
#include "driver/reuse.h"
#include "graphopt/compile.h"
#include "graphopt/text.h"
#include "support/format.h"
#include "terminal.h"

namespace graphopt::cli {
namespace {

struct Command {
  std::vector<std::string> graphs;
  InputFlags input;
  std::string output;
  std::string depfile;
  BuildTool depfile_for = BuildTool::Either;
  std::string opset;
  std::string target = "cpu";
  std::vector<std::string> reports;
  std::vector<std::string> expectations;
  std::vector<std::string> budgets;
  std::vector<std::string> dumps;
  bool has_weights_beside = false;
  bool no_fallback = false;
  bool quiet = false;
  std::string reuse_key;
  int host_socket = -1;
  std::vector<std::string> host_passes;
  std::vector<std::string> host_derivatives;
  CompileOptions options;
};

std::shared_ptr<const Target> find_target(const std::string& name) {
  if (name == "cpu") return cpu_target();
  if (name == "cuda") return cuda_target();
  if (std::error_code missing; !std::filesystem::exists(name, missing) &&
                               name.find_first_of("./") == name.npos && name != "-")
    fail("there is no target named '{}'\n  help: --target takes cpu, cuda, or a target's file",
         name);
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
  app.add_flag("--deterministic", options.deterministic,
               "Have a GPU give the same bits on each run");
  app.add_flag("--deterministic-convolutions", options.deterministic_convolutions,
               "The same for convolutions alone");
  app.add_flag("--cuda-graphs", options.cuda_graphs,
               "Have a GPU's library replay its launches as CUDA graphs");
  add_repeatable(app, "--disable", "NAME", options.disable,
                 "Turn off a built-in fusion or an optional pass");
  app.add_flag("--train", options.train, "Derive the backward of a graph that has none");
  app.add_flag("--freeze", options.freeze,
               "For inference: fold and pack the weights once, not on each call");
  app.add_flag("--weights-beside", command.has_weights_beside,
               "Write the stored weights to OUT.safetensors, not into the library");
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
  add_choice(app, "--depfile-for", {{"make", BuildTool::Make}, {"ninja", BuildTool::Ninja}},
             command.depfile_for, "Spell the depfile's paths for only one of them")
      ->needs("--depfile");
  app.add_flag("-q,--quiet", command.quiet, "Print no summary and no progress");
}

// These are for the Python package alone.
void declare_hidden(CLI::App& app, Command& command) {
  // The key has those of its flags that name no file.
  app.add_option("--reuse", command.reuse_key)->group("")->needs("--quiet");
  app.add_option("--most-rewrites", command.options.most_rewrites)->group("");
  app.add_option("--host", command.host_socket)->group("");
  app.add_option("--host-pass", command.host_passes)->group("")->needs("--host");
  app.add_option("--host-derivative", command.host_derivatives)->group("")->needs("--host");
  app.add_option("--host-op", command.options.registered_ops)->group("")->needs("--host");
}

std::unique_ptr<Host> connect_host(Command& command) {
  if (command.host_socket < 0) return nullptr;
  auto host = std::make_unique<Host>(command.host_socket);
  CompileOptions& options = command.options;
  if (!options.rules && !command.host_passes.empty()) options.rules.emplace();
  for (const std::string& name : command.host_passes)
    options.rules->add_pass(name, host->pass(name));
  for (const std::string& op : command.host_derivatives)
    options.derivatives[op] = host->derivative();
  options.run_library = std::bind_front(&Host::run_library, host.get());
  return host;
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
  if (!command.quiet) options.on_progress = show_progress;
  options.after_pass = [&command](std::string_view pass, const Graph& graph) {
    if (std::ranges::count(command.dumps, pass) == 0 &&
        std::ranges::count(command.dumps, "all") == 0)
      return;
    clear_progress();
    std::cerr << "# after " << pass << '\n' << to_text(graph);
  };
}

// "FILE", or "NAME=FILE" unless a file has that whole name.
EntryFile entry_file(const std::string& argument, bool is_alone) {
  const std::filesystem::path path = argument;
  const size_t equals = argument.find('=');
  std::error_code missing;
  if (equals != std::string::npos && equals > 0 && argument.find('/') > equals &&
      !exists(path, missing))
    return {argument.substr(0, equals), argument.substr(equals + 1)};
  return {is_alone ? kOnlyEntryPoint : path.stem().string(), path};
}

FileJob files_of(const Command& command) {
  FileJob job{.output = command.output,
              .reports = {command.reports.begin(), command.reports.end()},
              .depfile = command.depfile,
              .depfile_for = command.depfile_for,
              .has_weights_beside = command.has_weights_beside};
  for (const std::string& graph : command.graphs)
    job.entries.push_back(entry_file(graph, command.graphs.size() == 1));
  for (const auto* files : {&command.input.rule_files, &command.input.plugins})
    job.other_inputs.insert(job.other_inputs.end(), files->begin(), files->end());
  if (command.target != "cpu" && command.target != "cuda")
    job.other_inputs.emplace_back(command.target);
  return job;
}

void compile_as(Command& command) {
  CompileOptions& options = command.options;
  if (!command.opset.empty() && (options.emit == Emit::Library || options.emit == Emit::Source))
    fail("--opset goes with --emit json, ir or dot");
  const auto start = std::chrono::steady_clock::now();
  // With the files' hashes from before and after they are parsed, one that is saved meanwhile
  // cannot put the old text's result under the new text's key.
  if (!command.reuse_key.empty()) command.reuse_key += describe_inputs(files_of(command));
  read_checks(command);
  options.shapes = command.input.hints();
  options.rules = command.input.load_rules();
  options.target = find_target(command.target);
  const std::unique_ptr<Host> host = connect_host(command);
  watch(command);
  if (!command.reuse_key.empty()) {
    const std::string fault =
        compile_or_reuse(files_of(command), options, command.reuse_key, host.get());
    if (!fault.empty()) std::cerr << "it compiles without its cache, since " << fault << '\n';
    return;
  }
  const Report report = compile_files(files_of(command), options);
  clear_progress();
  if (command.quiet && options.explain.empty()) return;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  const bool is_taken = command.output == "-" || std::ranges::count(command.reports, "-") > 0;
  (is_taken ? std::cerr : std::cout)
      << fmt::format("{} -> {} in {:.2f} s\n{}", fmt::join(command.graphs, ", "), command.output,
                     elapsed.count(), summarize(report));
}

}  // namespace

void compile_command(int argc, char** argv) {
  CLI::App app("Compiles PyTorch's graphs, forward and backward together.", "graphopt");
  app.footer(
      "Other commands, each with its own --help:\n"
      "  graphopt inspect FILE              describes a graph or a compiled library\n"
      "  graphopt run LIB.so                calls a library, and times it\n"
      "  graphopt identify FILE             says what kind of file it is\n"
      "  graphopt bundle LIB.so -o FOLDER   makes a folder that runs elsewhere\n"
      "  graphopt ops                       lists the built-in ops\n"
      "  graphopt setup                     builds ahead of time what must match PyTorch");
  app.set_version_flag("--version", fmt::format("graphopt {}", version()));
  Command command;
  app.add_option("INPUT", command.graphs,
                 "A graph as JSON or text, a .pt2 file or TorchScript; - is standard input. "
                 "Several become entry points, named after their files or as NAME=FILE")
      ->required();
  command.input.declare(app);
  declare_output(app, command);
  declare_checks(app, command);
  declare_hidden(app, command);
  if (parse(app, argc, argv)) compile_as(command);
}

}  // namespace graphopt::cli
