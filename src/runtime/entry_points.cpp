#include "runtime/entry_points.h"

#include <algorithm>

#include "runtime/failure.h"
#include "runtime/guards.h"

namespace graphopt::runtime {
namespace {

// A port has a flag if it does in any case.
std::vector<graphopt_port> describe(const EntryPoint& entry, Table<PortEntry> Program::* table) {
  const Program& first = *entry.cases[0];
  std::vector<graphopt_port> ports;
  for (const PortEntry& port : first.*table) {
    const ConcreteType example = concrete_type(port.tensor, first.integers.data);
    graphopt_port described{port.name,
                            port.type,
                            example.dtype,
                            static_cast<int32_t>(example.sizes.size()),
                            example.sizes.data(),
                            example.strides.data(),
                            0,
                            -1};
    for (const Program* program : entry.cases) {
      const PortEntry& own = (program->*table)[std::ssize(ports)];
      described.flags |= own.flags;
      described.of = std::max(described.of, own.of);
    }
    ports.push_back(described);
  }
  return ports;
}

// A quick look, which spares most calls an exception for each case before their own.
bool may_accept(const Program& program, const DLTensor* inputs) {
  return program.failed_guard(read_symbols(program, inputs).data(), 0) < 0;
}

}  // namespace

OpenEntryPoint::OpenEntryPoint(const EntryPoint& entry, const void* const* weights)
    : inputs_(describe(entry, &Program::inputs)),
      outputs_(describe(entry, &Program::outputs)),
      tangents_(describe(entry, &Program::tangents)),
      gradients_(describe(entry, &Program::gradients)) {
  // Only an entry point without a backward has several cases.
  const Program& first = *entry.cases[0];
  abi = {.abi_version = GRAPHOPT_ABI_HAS_INSTANCES,
         .input_count = first.inputs.count,
         .output_count = first.outputs.count,
         .tangent_count = first.tangents.count,
         .gradient_count = first.gradients.count,
         .inputs = inputs_.data(),
         .outputs = outputs_.data(),
         .tangents = tangents_.data(),
         .gradients = gradients_.data(),
         .has_backward = first.has_backward ? 1 : 0,
         .backward_is_random = first.backward_is_random ? 1 : 0,
         .description = first.description,
         .weights = weights,
         .device_type = first.device().type,
         .saved_count = first.saved.count,
         .has_checkpoints = first.has_checkpoints ? 1 : 0,
         .held_count = first.saved_held_count,
         .name = entry.name};
  for (const Program* program : entry.cases) {
    cases_.emplace_back(*program);
    if (program->forward_is_random) abi.forward_is_random = 1;
    if (program->late_steps.count > 0) abi.has_late_sizes = 1;
    abi.varying |= program->varying;
  }
}

PlanReference OpenEntryPoint::prepare(const DLTensor* inputs) {
  const auto plan_in = [&](PlanCache& plans) {
    return plans.for_inputs(inputs, plans.program().device().context_for(plans.program(), inputs));
  };
  for (size_t i = 0; cases_.size() > 1 && i < cases_.size(); ++i) {
    if (!may_accept(cases_[i].program(), inputs)) continue;
    try {
      return plan_in(cases_[i]);
    } catch (const Failure& failure) {
      if (failure.status() != GRAPHOPT_BAD_ARGUMENT) throw;
    }
  }
  // If no case accepts the inputs, the general one says why.
  return plan_in(cases_.front());
}

PlanReference OpenEntryPoint::resume(const ArenaHeader& header) {
  for (PlanCache& plans : cases_) {
    if (plans.program().identity != header.identity) continue;
    const auto* symbols = reinterpret_cast<const i64*>(&header + 1);
    return plans.obtain({symbols, symbols + plans.program().symbols.count},
                        static_cast<int>(header.stage), static_cast<int>(header.context));
  }
  return nullptr;
}

}  // namespace graphopt::runtime
