#include "driver/file_job.h"

#include <algorithm>

#include "driver/compilation.h"
#include "format/weight_files.h"
#include "frontend/reading.h"
#include "graphopt/error.h"
#include "ops/shapes.h"
#include "report/budgets.h"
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
                                  library_directory() / "libgraphopt_runtime.a", job.input};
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

}  // namespace

Report compile_files(const FileJob& job, CompileOptions options) {
  options.wants_page = options.wants_page || std::ranges::any_of(job.reports, is_page);
  check_options(options);
  std::vector<fs::path> inputs = inputs_of(job);
  std::vector<fs::path> outputs = outputs_of(job);
  check_outputs(outputs, inputs);

  Stages stages(options);
  const Model model = stages.run("read", [&] { return read_input(job.input, options); });
  Graph& graph = *model.graph;

  // Only the graph can tell whether files of weights are among the inputs and the outputs.
  if (!model.weights.empty()) inputs.push_back(model.weights);
  std::vector<fs::path> weight_sources;
  if (!graph.weights_id.empty())
    weight_sources.push_back(model.weights.empty() ? job.input : model.weights);
  if (is_stream(job.output) || options.emit == Emit::Dot) graph.weights_id.clear();
  const fs::path weights = weights_path(job.output);
  bool writes_weights = false;
  if (options.emit != Emit::Library && !graph.weights_id.empty()) {
    outputs.push_back(weights);
    check_outputs(outputs, {});
    writes_weights = !adopt_weights_file(graph, weights);
    if (!writes_weights) outputs.pop_back();
  }
  check_outputs(outputs, inputs);
  if (writes_weights) check_replaceable(graph, weights);
  const auto list_dependencies = [&] {
    return job.depfile.empty() ? "" : to_depfile(job.output, inputs, job.depfile_for);
  };
  std::string dependencies = list_dependencies();

  auto [artifact, report] = compile_in(stages, graph, options, model.archive);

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
  const OutputFile output = {job.output, artifact, options.emit == Emit::Library, weight_sources};
  const std::string tensors = writes_weights ? to_safetensors(graph) : "";
  weight_sources.push_back(job.output);
  if (writes_weights) files.push_back({weights, tensors, false, weight_sources});
  if (!job.depfile.empty()) files.push_back({job.depfile, dependencies});
  files.push_back(output);  // last, so that make finds it no older than the rest
  replace_files(files);
  return report;
}

Report compile_file(const fs::path& input, const fs::path& output, const CompileOptions& options) {
  return compile_files({.input = input, .output = output}, options);
}

}  // namespace graphopt
