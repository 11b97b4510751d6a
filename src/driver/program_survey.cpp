#include "driver/program_survey.h"

#include "import/json_args.h"
#include "support/format.h"

namespace graphopt {

void require_cpu(const Graph& graph) {
  const auto check = [](const Value* value) {
    if (value == nullptr || value->type().device == "cpu") return;
    fail<UnsupportedError>("'{}' is on device {}, but the target is the CPU", value->name(),
                           value->type().device);
  };
  for (const Input& input : graph.inputs()) check(input.value);
  for (const Node* node : graph.nodes()) {
    for (const Value* result : node->results()) check(result);
  }
}

std::string describe_library(const Graph& graph, const CompileOptions& options,
                             const Report& report) {
  Json description = {
      {"compiler", version()}, {"arch", options.arch}, {"fallbacks", Json::array()}};
  for (const auto* ops : {&report.fallbacks, &report.native_ops, &report.custom_ops}) {
    for (const auto& [name, count] : *ops) description["fallbacks"].push_back(name);
  }
  if (Json metadata = Json::parse(graph.metadata, nullptr, false); !metadata.is_discarded()) {
    description["metadata"] = std::move(metadata);
  }
  return description.dump(-1, ' ', true, Json::error_handler_t::replace);
}

void survey_program(const std::vector<Launch>& launches, const MemoryPlan& memory,
                    const cpu::Source& source, Report& report) {
  for (const Launch& launch : launches) {
    if (const auto* call = std::get_if<RoutineCall>(&launch.work)) {
      if (call->routine != "torch_call" && call->routine != kBindSize)
        ++report.routines[call->routine];
    } else {
      ++(launch.phase == Phase::Forward ? report.forward_kernels : report.backward_kernels);
    }
  }
  report.distinct_kernels = std::ssize(source.kernels);
  report.arena_bytes = memory.example_peak();
}

void add_calls(Report& outer, const Report& inner) {
  for (const auto calls :
       {&Report::fallbacks, &Report::native_ops, &Report::custom_ops, &Report::routines}) {
    for (const auto& [name, count] : inner.*calls) (outer.*calls)[name] += count;
  }
}

}  // namespace graphopt
