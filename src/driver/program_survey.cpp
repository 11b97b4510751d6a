#include "driver/program_survey.h"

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
