#include "driver/file_job.h"

#include <algorithm>

#include "driver/compilation.h"
#include "format/weight_files.h"
#include "frontend/reading.h"
#include "graphopt/error.h"
#include "ops/shapes.h"
#include "report/budgets.h"
#include "runtime/program.h"
#include "support/format.h"
#include "support/outputs.h"
#include "targets/queries.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

bool is_page(const fs::path& report) {
  return report.string().ends_with(".html") || report.string().ends_with(".htm");
}

std::vector<fs::path> inputs_of(const FileJob& job) {
  std::vector<fs::path> inputs = {library_directory() / "libgraphopt.so",
                                  library_directory() / "libgraphopt_runtime.a"};
  for (const EntryFile& entry : job.entries) inputs.push_back(entry.path);
  inputs.insert(inputs.end(), job.other_inputs.begin(), job.other_inputs.end());
  return inputs;
}

std::vector<fs::path> outputs_of(const FileJob& job) {
  std::vector<fs::path> outputs = {job.output};
  outputs.insert(outputs.end(), job.reports.begin(), job.reports.end());
  if (!job.depfile.empty()) outputs.push_back(job.depfile);
  return outputs;
}

Model read_input(const fs::path& input, const CompileOptions& options) {
  const auto keep = ops::joined(options.keep, targets::wanted_ops(*options.target));
  return read_model(input, {options.shapes, keep},
                    options.rules ? options.rules->ops() : standard_ops());
}

void check_job(const FileJob& job, const CompileOptions& options) {
  const bool is_program = options.emit == Emit::Library || options.emit == Emit::Source;
  if (job.entries.size() > 1 && !is_program)
    fail("a graph file has one entry point\n  help: give --emit one input at a time");
  if (job.entries.size() > runtime::kMostEntryPoints)
    fail<UnsupportedError>("a library has at most {} entry points", runtime::kMostEntryPoints);
  for (const EntryFile& entry : job.entries) {
    if (std::ranges::count(job.entries, entry.name, &EntryFile::name) > 1)
      fail("two entry points are named '{}'\n  help: name each, as in decode=in.json", entry.name);
  }
  if (job.has_weights_beside && (options.emit != Emit::Library || is_stream(job.output) ||
                                 targets::backend_of(*options.target) != "cpu"))
    fail("--weights-beside is for a library for the CPU that is written to a file");
}

// What has been read.
struct Models {
  std::vector<Model> models;
  std::vector<EntryPoint> entries;
  std::vector<fs::path> weight_sources;
};

Models read_entries(const FileJob& job, const CompileOptions& options) {
  Models read;
  for (const auto& [name, path] : job.entries) {
    const Model& model = read.models.emplace_back(read_input(path, options));
    EntryPoint& entry = read.entries.emplace_back(name, model.graph.get());
    entry.archive = model.archive;
    for (const auto& other : model.cases) entry.cases.push_back(other.get());
    if (!model.graph->weights_id.empty())
      read.weight_sources.push_back(model.weights.empty() ? path : model.weights);
    share_weights(read.entries);
  }
  return read;
}

}  // namespace

Report compile_files(const FileJob& job, CompileOptions options) {
  options.wants_page = options.wants_page || std::ranges::any_of(job.reports, is_page);
  check_options(options);
  check_job(job, options);
  std::vector<fs::path> inputs = inputs_of(job);
  std::vector<fs::path> outputs = outputs_of(job);
  check_outputs(outputs, inputs);

  Stages stages(options);
  Models read = stages.run("read", [&] { return read_entries(job, options); });
  Graph& graph = *read.entries.front().graph;

  // Only the graphs can tell whether files of weights are among the inputs and the outputs.
  for (const Model& model : read.models) {
    if (!model.weights.empty()) inputs.push_back(model.weights);
  }
  std::vector<fs::path> weight_sources = read.weight_sources;
  if (job.has_weights_beside && weight_sources.empty())
    fail("there are no stored weights to put beside the library\n  help: export with weights=True");
  if (is_stream(job.output) || options.emit == Emit::Dot) graph.weights_id.clear();
  const fs::path weights = weights_path(job.output);
  const auto must_write = [&](Graph& holder) {
    check_outputs(ops::joined(outputs, {weights}), {});
    if (adopt_weights_file(holder, weights)) return false;
    outputs.push_back(weights);
    check_outputs(outputs, inputs);
    check_replaceable(holder, weights);
    return true;
  };
  bool writes_weights =
      options.emit != Emit::Library && !graph.weights_id.empty() && must_write(graph);
  check_outputs(outputs, inputs);
  const auto list_dependencies = [&] {
    return job.depfile.empty() ? "" : to_depfile(job.output, inputs, job.depfile_for);
  };
  std::string dependencies = list_dependencies();

  const SharedBytes artifact = compile_in(stages, read.entries, options, job.has_weights_beside);
  Report report = std::move(stages.report);

  // A library's are known only now, since rules may have transformed them.
  std::unique_ptr<Graph> gathered = job.has_weights_beside ? gather_weights(read.entries) : nullptr;
  if (gathered) writes_weights = must_write(*gathered);
  const std::string tensors = writes_weights ? to_safetensors(gathered ? *gathered : graph) : "";
  // Writing a library brings its weights into memory again.
  gathered.reset();
  read = {};

  if (!report.kernel_files.empty()) {
    inputs = ops::joined(inputs, report.kernel_files);
    check_outputs(outputs, inputs);
    dependencies = list_dependencies();
  }
  std::vector<OutputFile> files;
  const std::string figures = job.reports.empty() ? "" : to_json(report);
  for (const fs::path& path : job.reports)
    files.push_back({path, is_page(path) ? report.page : figures});
  try {
    check_budgets(options, report);
  } catch (const CheckError&) {
    replace_files(files);
    throw;
  }
  const OutputFile output = {job.output, artifact.view, options.emit == Emit::Library,
                             weight_sources};
  weight_sources.push_back(job.output);
  if (writes_weights) files.push_back({weights, tensors, false, weight_sources});
  if (!job.depfile.empty()) files.push_back({job.depfile, dependencies});
  files.push_back(output);  // last, so that make finds it no older than the rest
  replace_files(files);
  return report;
}

Report compile_file(const fs::path& input, const fs::path& output, const CompileOptions& options) {
  return compile_files({.entries = {{kOnlyEntryPoint, input}}, .output = output}, options);
}

}  // namespace graphopt
