#include <chrono>
#include <cmath>
#include <iostream>

#include "commands.h"
#include "format/weight_files.h"
#include "ir/dlpack_types.h"
#include "report/description.h"
#include "run_inputs.h"
#include "support/file_kinds.h"
#include "support/files.h"
#include "support/format.h"
#include "support/outputs.h"

namespace graphopt::cli {
namespace {

using Clock = std::chrono::steady_clock;

struct RunFlags {
  std::string library, entry, inputs, weights, output, expected;
  std::vector<std::string> shapes;
  uint64_t seed = 0;
  int repeats = 10;
  double tolerance = 1e-4;
  bool profiles = false;
  bool as_json = false;
};

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Sums the time of each step, without that of the steps inside it.
class StepProfile {
 public:
  graphopt_observer observer() {
    return {this,
            [](void* self, const char* name, const char* origin) {
              static_cast<StepProfile*>(self)->open_.push_back({name, origin, Clock::now()});
            },
            [](void* self) { static_cast<StepProfile*>(self)->end(); }};
  }

  // The slowest first.
  [[nodiscard]] Json per_call(int calls) const {
    std::vector<Json> steps;
    for (const auto& [step, total] : totals_)
      steps.push_back({{"name", step.first}, {"origin", step.second}, {"ms", total / calls}});
    std::ranges::stable_sort(steps, std::greater(),
                             [](const Json& step) { return step["ms"].get<double>(); });
    return steps;
  }

 private:
  struct Open {
    const char* name;
    const char* origin;
    Clock::time_point start;
    double inner = 0;
  };

  void end() {
    const Open step = open_.back();
    const double elapsed = milliseconds_since(step.start);
    open_.pop_back();
    totals_[{step.name, step.origin}] += elapsed - step.inner;
    if (!open_.empty()) open_.back().inner += elapsed;
  }

  std::vector<Open> open_;
  std::map<std::pair<std::string, std::string>, double> totals_;
};

// Completes the given tensors with seeded ones, and hands the instance those that are its own.
run::Tensors arguments_for(run::Instance& instance, const graphopt_library& entry,
                           const RunFlags& flags, bool has_weights) {
  run::Tensors arguments = flags.inputs.empty() ? run::Tensors() : read_tensors(flags.inputs);
  SeededInputs seeded(entry, arguments, InputFlags{.shapes = flags.shapes}.hints(), flags.seed);
  for (int i = 0; i < entry.input_count; ++i) {
    const graphopt_port& port = entry.inputs[i];
    const bool is_held = (port.flags & (GRAPHOPT_PARAMETER | GRAPHOPT_BUFFER)) != 0;
    if (!arguments.contains(port.name)) {
      if (is_held && (has_weights || (entry.weights != nullptr && entry.weights[i] != nullptr)))
        continue;
      // A result from a file's inputs would be taken for real, so nothing is made up beside them.
      if (!flags.inputs.empty())
        fail("{} lacks '{}', which is {}", flags.inputs, port.name, port.type);
      arguments.emplace(port.name, seeded.make(port));
    }
    if (is_held && entry.abi_version >= GRAPHOPT_ABI_HAS_INSTANCES)
      instance.set(port.name, arguments.extract(port.name).mapped());
  }
  return arguments;
}

run::Tensors call_once(run::Instance& instance, const std::string& entry,
                       const run::Tensors& arguments) {
  const run::Differentiated results = instance.entry(entry).has_backward != 0
                                          ? instance.differentiate(entry, arguments)
                                          : run::Differentiated{instance.call(entry, arguments)};
  run::Tensors named;
  for (const run::Tensor& output : results.outputs)
    named.emplace(fmt::format("output {}", named.size()), output);
  for (const auto& [name, gradient] : results.gradients)
    named.emplace("gradient of " + name, gradient);
  return named;
}

// Returns the largest error, relative to the largest magnitude in its tensor.
double compare(const run::Tensors& results, const RunFlags& flags) {
  const run::Tensors wanted = read_tensors(flags.expected);
  if (wanted.empty()) fail("{} has no tensors", flags.expected);
  double worst = 0;
  for (const auto& [name, tensor] : wanted) {
    const auto found = results.find(name);
    if (found == results.end())
      fail(
          "{} has '{}', which is no result\n  help: those are named as in 'output 0' and 'gradient "
          "of x'",
          flags.expected, name);
    if (type_of(found->second) != type_of(tensor))
      fail<CheckError>("'{}' is {}, but should be {}", name, type_of(found->second),
                       type_of(tensor));
    const std::vector<double> expected = elements_of(tensor);
    const std::vector<double> actual = elements_of(found->second);
    double scale = 0;
    double error = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      if (std::isfinite(expected[i])) scale = std::max(scale, std::abs(expected[i]));
      if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
      const double difference = std::abs(actual[i] - expected[i]);
      error = std::max(error, std::isnan(difference) ? HUGE_VAL : difference);
    }
    if (error > 0 && scale > 0) error /= scale;
    if (error > (is_float(from_dlpack(tensor.dtype()).value()) ? flags.tolerance : 0))
      fail<CheckError>("'{}' differs from {} by {:.3g} of its largest value", name, flags.expected,
                       error);
    worst = std::max(worst, error);
  }
  return worst;
}

void print_run(const Json& report, std::ostream& out) {
  constexpr size_t kShownSteps = 20;
  for (const auto& [name, type] : report["results"].items())
    out << fmt::format("{}: {}\n", name, type.get<std::string>());
  if (report.contains("error"))
    out << fmt::format("error     {:.3g}\n", report["error"].get<double>());
  out << fmt::format("first     {:.3f} ms\n", report["first_ms"].get<double>());
  if (report.contains("median_ms"))
    out << fmt::format("median    {:.3f} ms\n", report["median_ms"].get<double>());
  const Json steps = report.value("steps", Json::array());
  for (size_t i = 0; i < std::min(steps.size(), kShownSteps); ++i) {
    out << fmt::format("{:9.3f} ms  {}  {}\n", steps[i]["ms"].get<double>(),
                       steps[i]["name"].get<std::string>(), steps[i]["origin"].get<std::string>());
  }
}

void run_library(const RunFlags& flags) {
  if (std::isnan(flags.tolerance)) fail("--tolerance takes a number");
  if (!flags.inputs.empty() && !flags.shapes.empty())
    fail("--shape is for seeded inputs, and --inputs has the sizes already");
  check_kind(
      flags.library, kind_of_file(flags.library), {FileKind::Library},
      {"a library that graphopt compiled", "compile a graph with 'graphopt FILE -o LIB.so'"});
  // dlopen would crash on a file that ends early.
  const Json description = in_context([&] { return flags.library; },
                                      [&] { return description_in(map_file(flags.library).view); });
  std::vector<std::filesystem::path> read = {flags.library, weights_path(flags.library)};
  for (const std::string& file : {flags.inputs, flags.weights, flags.expected}) {
    if (!file.empty()) read.emplace_back(file);
  }
  if (!flags.output.empty()) check_outputs({flags.output}, read);

  const auto opened = Clock::now();
  run::Instance instance(flags.library);
  if (!flags.weights.empty()) instance.load(flags.weights);
  const double opening = milliseconds_since(opened);
  instance.seed(flags.seed);
  const graphopt_library& entry = instance.entry(flags.entry);
  const run::Tensors arguments = arguments_for(
      instance, entry, flags, !flags.weights.empty() || description.contains("weights_beside"));

  const auto start = Clock::now();
  const run::Tensors results = call_once(instance, flags.entry, arguments);
  Json report = {{"first_ms", opening + milliseconds_since(start)}, {"results", Json::object()}};
  for (const auto& [name, tensor] : results) report["results"][name] = type_of(tensor);
  // These come first, since they are needed most when the comparison fails.
  if (!flags.output.empty())
    replace_files({{flags.output, to_safetensors(results), false, {flags.library}}});
  if (!flags.expected.empty()) report["error"] = compare(results, flags);

  std::vector<double> times;
  while (std::ssize(times) < flags.repeats) {
    const auto before = Clock::now();
    call_once(instance, flags.entry, arguments);
    times.push_back(milliseconds_since(before));
  }
  std::ranges::sort(times);
  if (!times.empty()) report["median_ms"] = times[times.size() / 2];
  if (flags.profiles) {
    if (entry.abi_version < GRAPHOPT_ABI_OBSERVES_STEPS)
      fail<UnsupportedError>("this library is too old to be profiled\n  help: compile it again");
    StepProfile profile;
    const graphopt_observer observer = profile.observer();
    const int calls = std::max(flags.repeats, 1);
    entry.observe(&observer);
    for (int i = 0; i < calls; ++i) call_once(instance, flags.entry, arguments);
    entry.observe(nullptr);
    report["steps"] = profile.per_call(calls);
  }
  std::ostream& out = flags.output == "-" ? std::cerr : std::cout;
  if (!flags.as_json) return print_run(report, out);
  out << report.dump(1, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace

void run_command(int argc, char** argv) {
  CLI::App app("Calls a library for the CPU, with its backward if it has one, and times it.",
               "graphopt run");
  RunFlags flags;
  app.add_option("LIBRARY", flags.library, "What graphopt compiled")->required();
  app.add_option("--entry", flags.entry, "The entry point; by default the first")
      ->type_name("NAME");
  app.add_option("--inputs", flags.inputs, "Safetensors, by name; by default they are seeded")
      ->type_name("FILE");
  app.add_option("--weights", flags.weights, "Safetensors that replace the stored weights")
      ->type_name("FILE");
  add_repeatable(app, "--shape", "INPUT=SIZES", flags.shapes,
                 "Size a seeded input, as in ids=1x64");
  app.add_option("--seed", flags.seed, "Of the seeded inputs, and of the library's draws");
  app.add_option("-o,--output", flags.output, "Write the first call's results as safetensors")
      ->type_name("FILE");
  app.add_option("--compare", flags.expected, "Fail unless they agree with these safetensors")
      ->type_name("FILE");
  app.add_option("--tolerance", flags.tolerance, "For that, as a share of a result's largest value")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--repeat", flags.repeats, "How many more calls to time")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--profile", flags.profiles, "Time each step too");
  app.add_flag("--json", flags.as_json, "Print JSON");
  if (!parse(app, argc, argv)) return;
  try {
    run_library(flags);
  } catch (const run::Error& error) {
    fail("{}", error.what());
  }
}

}  // namespace graphopt::cli
