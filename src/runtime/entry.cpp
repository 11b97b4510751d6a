// The C interface of a compiled library.
#include <cstdio>

#include "runtime/failure.h"
#include "runtime/plan_cache.h"
#include "runtime/trace.h"

// Generated source defines this.
extern "C" const graphopt::runtime::Program graphopt_program;
// Only a library with stored weights defines this.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] const void* const graphopt_weights[];

namespace graphopt::runtime {
namespace {

const Program& program = graphopt_program;

PlanCache& plans() {
  static PlanCache cache(program);
  return cache;
}

void require(bool holds, const char* message) {
  if (!holds) throw Failure(GRAPHOPT_BAD_ARGUMENT, message);
}

void check_processor() {
  if (const char* name = program.missing_extension()) {
    throw Failure(GRAPHOPT_FAILED, std::string("this library needs ") + name +
                                       ", which this CPU lacks; compile it with another --arch");
  }
}

template <class Action>
graphopt_status reporting_to(graphopt_error* error, const Action& action) noexcept {
  try {
    action();
    return GRAPHOPT_OK;
  } catch (const std::exception& exception) {
    if (error != nullptr)
      static_cast<void>(
          std::snprintf(error->message, sizeof error->message, "%s", exception.what()));
    const auto* failure = dynamic_cast<const Failure*>(&exception);
    return failure != nullptr ? failure->status() : GRAPHOPT_FAILED;
  }
}

graphopt_status prepare(const DLTensor* inputs, const graphopt_plan** plan, graphopt_error* error) {
  return reporting_to(error, [&] {
    check_processor();
    require(plan != nullptr && (inputs != nullptr || program.inputs.count == 0),
            "prepare was given a null pointer");
    *plan = plans().for_inputs(inputs, program.device().context_for(program, inputs)).release();
  });
}

graphopt_status resume(const void* arena, const graphopt_plan** plan, graphopt_error* error) {
  return reporting_to(error, [&] {
    const auto* header = static_cast<const ArenaHeader*>(arena);
    require(plan != nullptr && header != nullptr && header->identity == program.identity,
            "the arena was not filled by this library's forward");
    const auto* symbols = reinterpret_cast<const i64*>(header + 1);
    *plan = plans()
                .obtain({symbols, symbols + program.symbols.count}, static_cast<int>(header->stage),
                        static_cast<int>(header->context))
                .release();
  });
}

void release(const graphopt_plan* plan) {
  if (plan != nullptr) static_cast<const Plan*>(plan)->release();
}

template <void (Plan::*Phase)(const graphopt_call&) const>
graphopt_status run(const graphopt_plan* plan, const graphopt_call* call, graphopt_error* error) {
  return reporting_to(error, [&] {
    require(plan != nullptr && call != nullptr && call->arena != nullptr,
            "the plan, the call or its arena is null");
    require(reinterpret_cast<uintptr_t>(call->arena) % GRAPHOPT_ARENA_ALIGNMENT == 0,
            "the arena is not aligned to 64 bytes");
    (static_cast<const Plan*>(plan)->*Phase)(*call);
  });
}

graphopt_status synchronize(const graphopt_plan* plan, const graphopt_call* call,
                            graphopt_error* error) {
  return reporting_to(error, [&] {
    require(plan != nullptr && call != nullptr, "the plan or the call is null");
    static_cast<const Plan*>(plan)->synchronize(*call);
  });
}

std::vector<graphopt_port> describe(Table<PortEntry> entries) {
  std::vector<graphopt_port> ports;
  for (const PortEntry& entry : entries) {
    const ConcreteType example = concrete_type(entry.tensor, program.integers.data);
    ports.push_back({entry.name, entry.type, example.dtype,
                     static_cast<int32_t>(example.sizes.size()), example.sizes.data(),
                     example.strides.data(), entry.flags, entry.of});
  }
  return ports;
}

}  // namespace
}  // namespace graphopt::runtime

[[gnu::visibility("default")]] const graphopt_library* graphopt_entry() {
  using namespace graphopt::runtime;
  static const auto inputs = describe(program.inputs);
  static const auto outputs = describe(program.outputs);
  static const auto tangents = describe(program.tangents);
  static const auto gradients = describe(program.gradients);
  static const graphopt_library library = {
      .abi_version = GRAPHOPT_ABI_TELLS_DETERMINISM,
      .input_count = program.inputs.count,
      .output_count = program.outputs.count,
      .tangent_count = program.tangents.count,
      .gradient_count = program.gradients.count,
      .inputs = inputs.data(),
      .outputs = outputs.data(),
      .tangents = tangents.data(),
      .gradients = gradients.data(),
      .has_backward = program.has_backward ? 1 : 0,
      .forward_is_random = program.forward_is_random ? 1 : 0,
      .backward_is_random = program.backward_is_random ? 1 : 0,
      .description = program.description,
      .prepare = prepare,
      .resume = resume,
      .release = release,
      .forward = run<&Plan::forward>,
      .backward = run<&Plan::backward>,
      .freeze = run<&Plan::freeze>,
      .has_late_sizes = program.late_steps.count > 0 ? 1 : 0,
      .weights = graphopt_weights,
      .device_type = program.device().type,
      .synchronize = synchronize,
      .saved_count = program.saved.count,
      .has_checkpoints = program.has_checkpoints ? 1 : 0,
      .observe = exchange_observer,
      .held_count = program.saved_held_count,
      .varying = program.varying,
  };
  return &library;
}
