#include "report/program_survey.h"

namespace graphopt {

void survey_program(const std::vector<Launch>& launches, const MemoryPlan& memory,
                    const Source& source, Report& report) {
  for (const Launch& launch : launches) {
    if (const auto* call = std::get_if<RoutineCall>(&launch.work)) {
      if (!call->is<Routines::TorchCall, Routines::NativeCall, BindSize>())
        ++report.routines[std::string(call->name())];
    } else {
      ++(launch.phase == Phase::Forward ? report.forward_kernels : report.backward_kernels);
    }
  }
  report.distinct_kernels = std::ssize(source.kernels);
  report.arena_bytes = memory.example_peak();
}

void add_calls(Report& outer, const Report& inner) {
  for (const auto calls : {&Report::fallbacks, &Report::native_ops, &Report::custom_ops,
                           &Report::native_kernels, &Report::formulas, &Report::routines}) {
    for (const auto& [name, count] : inner.*calls) (outer.*calls)[name] += count;
  }
}

}  // namespace graphopt
