#include "runtime/plan.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "runtime/arena.h"
#include "runtime/failure.h"
#include "runtime/guards.h"
#include "runtime/plan_cache.h"
#include "runtime/support/work.h"
#include "runtime/trace.h"

namespace graphopt::runtime {
namespace {

// Routines that ask OpenMP how many threads there are must get the plan's answer.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) : previous_(omp_get_max_threads()) {
    if (threads != previous_) omp_set_num_threads(threads);
  }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() {
    if (omp_get_max_threads() != previous_) omp_set_num_threads(previous_);
  }

 private:
  int previous_;
};

template <class Action>
void at_step(const StepEntry& entry, const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    const auto* failure = dynamic_cast<const Failure*>(&error);
    throw Failure(failure != nullptr ? failure->status() : GRAPHOPT_FAILED,
                  std::string(error.what()) + "\n  at " + entry.origin);
  }
}

Failure describe(const Fault& fault) {
  if (!fault.is_index) return {GRAPHOPT_FAILED, fault.message};
  return {GRAPHOPT_BAD_INDEX, "index " + std::to_string(fault.index) +
                                  " is out of range for size " + std::to_string(fault.size) +
                                  " in " + fault.message};
}

}  // namespace

Plan::Plan(const Program& program, Sizes sizes, int threads, PlanCache& cache)
    : graphopt_plan{},
      program_(program),
      cache_(cache),
      sizes_(std::move(sizes)),
      threads_(threads),
      steps_(program.steps.count) {
  const ThreadCount thread_count(threads);
  const int stage = sizes_.stage;
  const int end =
      stage < program.late_steps.count ? program.late_steps[stage] : program.steps.count;
  for (int i = stage > 0 ? program.late_steps[stage - 1] + 1 : 0; i < end; ++i) {
    const StepEntry& entry = program.steps[i];
    most_tensors_ = std::max(most_tensors_, entry.tensors.count);
    if (entry.kernel != nullptr) {
      const i64 work = sizes_.integers[entry.integers.first + kWork];
      steps_[i].threads = useful_threads(static_cast<double>(work), threads);
    } else {
      at_step(entry, [&] { steps_[i].routine = make_routine(entry); });
    }
  }
  lay_out_memory();
  outputs = (output_layouts_ = layouts(program.outputs, Storage::Output)).data();
  tangents = (tangent_layouts_ = layouts(program.tangents, Storage::Tangent)).data();
  gradients = (gradient_layouts_ = layouts(program.gradients, Storage::Gradient)).data();
}

void Plan::lay_out_memory() {
  const i64 start =
      round_up(static_cast<i64>(sizeof(ArenaHeader) + (sizes_.symbols.size() * sizeof(i64))),
               GRAPHOPT_ARENA_ALIGNMENT);
  i64 frozen_end = start;
  const auto freeze_bytes = [&](i64 bytes) {
    return std::exchange(frozen_end, frozen_end + round_up(bytes, GRAPHOPT_ARENA_ALIGNMENT));
  };
  std::vector<ArenaBlock> blocks;
  for (const auto& [bytes, first_step, last_step] : program_.allocations) {
    const bool is_frozen = first_step < program_.frozen_steps && last_step >= program_.frozen_steps;
    places_.push_back({is_frozen ? freeze_bytes(sizes_.integers[bytes]) : 0, is_frozen});
    blocks.push_back({is_frozen ? 0 : sizes_.integers[bytes], first_step, last_step});
  }
  for (int i = 0; i < program_.steps.count; ++i) {
    Step& step = steps_[i];
    const StepEntry& entry = program_.steps[i];
    i64 scratch = step.routine ? static_cast<i64>(step.routine->scratch_bytes()) : 0;
    if (entry.kernel != nullptr)
      scratch = sizes_.integers[entry.integers.first + kScratchBytes] * step.threads;
    if (program_.late_steps.count > 0)
      own_scratch_bytes_ = std::max(own_scratch_bytes_, std::exchange(scratch, 0));
    blocks.push_back({scratch, i, i});
    if (const size_t bytes = step.routine ? step.routine->packed_bytes() : 0;
        bytes > 0 && i >= program_.frozen_steps)
      step.packed_offset = freeze_bytes(static_cast<i64>(bytes));
  }
  arena_bytes = start + place_blocks(blocks);
  frozen_bytes = frozen_end > start || program_.frozen_steps > 0 ? frozen_end : 0;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (!places_[i].is_frozen) places_[i].offset = start + blocks[i].offset;
  }
  for (size_t i = 0; i < steps_.size(); ++i)
    steps_[i].scratch_offset = start + blocks[places_.size() + i].offset;

  std::vector<ArenaBlock> guests = gradient_blocks();
  place_in_gaps(guests, blocks, static_cast<i64>(arena_bytes) - start);
  for (const ArenaBlock& guest : guests)
    gradient_offsets_.push_back(guest.offset < 0 ? -1 : start + guest.offset);
  gradient_offsets = gradient_offsets_.data();
}

std::vector<ArenaBlock> Plan::gradient_blocks() const {
  const int end = program_.steps.count;
  std::vector<ArenaBlock> blocks;
  for (const PortEntry& port : program_.gradients)
    blocks.push_back({sizes_.integers[port.storage_bytes], end, end});
  for (int i = end - 1; i >= program_.forward_steps; --i) {
    const Range tensors = program_.steps[i].tensors;
    for (const TensorEntry& tensor :
         std::span(program_.tensors.data + tensors.first, tensors.count)) {
      if (tensor.storage == Storage::Gradient) blocks[tensor.index].first_step = i;
    }
  }
  return blocks;
}

void Plan::release() const {
  if (--references_ == 0) delete this;
}

RoutinePointer Plan::make_routine(const StepEntry& entry) const {
  const auto integers =
      std::span(sizes_.integers).subspan(entry.integers.first, entry.integers.count);
  const auto reals = std::span(sizes_.reals).subspan(entry.reals.first, entry.reals.count);
  RoutineSpec spec{
      {},       {integers.begin(), integers.end()}, {reals.begin(), reals.end()}, entry.text,
      threads_, program_.subprograms.data};
  for (int i = 0; i < entry.tensors.count; ++i) {
    const TensorEntry& tensor = program_.tensors[entry.tensors.first + i];
    Operand& operand = spec.operands.emplace_back();
    if (tensor.storage == Storage::Absent) continue;
    const ConcreteType type = sizes_.of(tensor);
    operand = {true,
               type.dtype,
               {type.sizes.begin(), type.sizes.end()},
               {type.strides.begin(), type.strides.end()},
               tensor.is_frozen};
  }
  return entry.make_routine(spec);
}

std::vector<graphopt_layout> Plan::layouts(Table<PortEntry> ports, Storage own) {
  std::vector<graphopt_layout> result;
  for (const PortEntry& port : ports) {
    const ConcreteType type = sizes_.of(port.tensor);
    const auto rank = static_cast<int32_t>(type.sizes.size());
    i64* shape = sizes_.integers.data() + port.tensor.type.first + 1;
    graphopt_layout layout{{nullptr,
                            {kDLCPU, 0},
                            rank,
                            type.dtype,
                            shape,
                            shape + rank,
                            static_cast<uint64_t>(type.offset * type.element_bytes())},
                           GRAPHOPT_OWN_STORAGE,
                           port.tensor.index,
                           static_cast<size_t>(sizes_.integers[port.storage_bytes])};
    if (port.tensor.storage != own) {
      layout.storage = GRAPHOPT_INPUT_STORAGE;
    } else if (port.tensor.index != std::ssize(result)) {
      layout.storage = GRAPHOPT_OUTPUT_STORAGE;
    }
    result.push_back(layout);
  }
  return result;
}

// Checks the tensors that have storage of their own and all of `flags`.
void Plan::check(Table<PortEntry> ports, const DLTensor* tensors, const char* role, Storage own,
                 unsigned flags) const {
  for (int i = 0; i < ports.count; ++i) {
    const PortEntry& port = ports[i];
    if ((port.flags & flags) != flags || port.tensor.storage != own || port.tensor.index != i)
      continue;
    if (tensors == nullptr ||
        (tensors[i].data == nullptr && std::ranges::count(sizes_.of(port.tensor).sizes, 0) == 0)) {
      throw Failure(GRAPHOPT_BAD_ARGUMENT, std::string(role) + "'" + port.name + "' has no memory");
    }
    check_tensor(program_, sizes_, port, tensors[i], role);
  }
}

void Plan::start_header(void* memory) const {
  auto* header = static_cast<ArenaHeader*>(memory);
  *header = {program_.identity, threads_, sizes_.stage, 0};
  std::ranges::copy(sizes_.symbols, reinterpret_cast<i64*>(header + 1));
}

bool Plan::is_filled(const void* memory) const {
  const auto* header = static_cast<const ArenaHeader*>(memory);
  return header != nullptr && header->identity == program_.identity &&
         header->threads == threads_ && header->stage == sizes_.stage && header->is_filled == 1 &&
         std::ranges::equal(sizes_.symbols, std::span(reinterpret_cast<const i64*>(header + 1),
                                                      sizes_.symbols.size()));
}

void Plan::freeze(const graphopt_call& call) const {
  if (frozen_bytes == 0) return;
  if (call.frozen == nullptr ||
      reinterpret_cast<uintptr_t>(call.frozen) % GRAPHOPT_ARENA_ALIGNMENT != 0)
    throw Failure(GRAPHOPT_BAD_ARGUMENT, "the frozen memory is null, or not aligned to 64 bytes");
  check(program_.inputs, call.inputs, "input ", Storage::Input, GRAPHOPT_FROZEN);
  start_header(call.frozen);
  run(0, program_.frozen_steps, call);
  const ThreadCount thread_count(threads_);
  std::vector<void*> data(most_tensors_);
  for (int i = program_.frozen_steps; i < program_.steps.count; ++i) {
    const Step& step = steps_[i];
    if (step.packed_offset < 0) continue;
    const Range tensors = program_.steps[i].tensors;
    for (int t = 0; t < tensors.count; ++t) {
      const TensorEntry& tensor = program_.tensors[tensors.first + t];
      data[t] = tensor.is_frozen ? address(tensor, call) : nullptr;
    }
    step.routine->prepack(data.data(), static_cast<std::byte*>(call.arena) + step.scratch_offset,
                          static_cast<std::byte*>(call.frozen) + step.packed_offset);
  }
  static_cast<ArenaHeader*>(call.frozen)->is_filled = 1;
}

void Plan::forward(const graphopt_call& call) const {
  if (frozen_bytes > 0 && !is_filled(call.frozen))
    throw Failure(GRAPHOPT_BAD_ARGUMENT,
                  "this library's weights are frozen: call freeze first, with this plan");
  check(program_.inputs, call.inputs, "input ", Storage::Input, 0);
  check(program_.outputs, call.outputs, "", Storage::Output, 0);
  check_overlap(program_, sizes_, call.inputs, GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD);
  start_header(call.arena);
  run(program_.frozen_steps, program_.forward_steps, call);
  static_cast<ArenaHeader*>(call.arena)->is_filled = 1;
}

void Plan::backward(const graphopt_call& call) const {
  if (!program_.has_backward) throw Failure(GRAPHOPT_BAD_ARGUMENT, "this library has no backward");
  if (!is_filled(call.arena)) {
    throw Failure(
        GRAPHOPT_BAD_ARGUMENT,
        "the arena does not hold what a forward call with this plan saved; backward uses that up");
  }
  check(program_.inputs, call.inputs, "input ", Storage::Input, GRAPHOPT_SAVED);
  check(program_.outputs, call.outputs, "", Storage::Output, GRAPHOPT_SAVED);
  check(program_.tangents, call.tangents, "", Storage::Tangent, 0);
  check(program_.gradients, call.gradients, "", Storage::Gradient, 0);
  static_cast<ArenaHeader*>(call.arena)->is_filled = 0;
  run(program_.forward_steps, program_.steps.count, call);
}

void* Plan::address(const TensorEntry& tensor, const graphopt_call& call) const {
  const auto storage = [&]() -> char* {
    switch (tensor.storage) {
      case Storage::Arena:
        return static_cast<char*>(places_[tensor.index].is_frozen ? call.frozen : call.arena) +
               places_[tensor.index].offset;
      case Storage::Input:
        return first_element(call.inputs[tensor.index]);
      case Storage::Output:  // which may be a view into its storage
        return first_element(call.outputs[tensor.index]) - outputs[tensor.index].tensor.byte_offset;
      case Storage::Tangent:
        return first_element(call.tangents[tensor.index]);
      case Storage::Gradient:
        return first_element(call.gradients[tensor.index]);
      case Storage::Constant:
        return static_cast<char*>(const_cast<void*>(program_.constants[tensor.index]));
      case Storage::Absent:
        break;
    }
    return nullptr;
  };
  return storage() +
         (tensor.type.count > 0 ? sizes_.integers[tensor.type.first] * (tensor.dtype_bits / 8) : 0);
}

void Plan::run(int first_step, int end_step, const graphopt_call& call) const {
  PlanReference later;
  graphopt_call moved = call;
  std::vector<DLTensor> moved_outputs;
  for (int step = run_stage(first_step, end_step, call); step < end_step;) {
    const Sizes& known = later ? later->sizes_ : sizes_;
    const StepEntry& entry = program_.steps[step];
    const void* value =
        (later ? *later : *this).address(program_.tensors[entry.tensors.first], moved);
    std::vector<i64> symbols = known.symbols;
    std::memcpy(&symbols[program_.observations.count + known.stage], value, sizeof(i64));
    at_step(entry, [&] { later = cache_.obtain(std::move(symbols), known.stage + 1, threads_); });
    later->start_header(call.arena);
    // Where an output starts in its storage may depend on the size.
    moved_outputs.assign(call.outputs, call.outputs + program_.outputs.count);
    for (size_t i = 0; i < moved_outputs.size(); ++i)
      moved_outputs[i].byte_offset +=
          later->outputs[i].tensor.byte_offset - outputs[i].tensor.byte_offset;
    moved.outputs = moved_outputs.data();
    step = later->run_stage(step + 1, end_step, moved);
  }
}

int Plan::run_stage(int first_step, int end_step, const graphopt_call& call) const {
  const ThreadCount thread_count(threads_);
  const AlignedBytes own_scratch = allocate_aligned(own_scratch_bytes_);
  std::vector<void*> data(most_tensors_);
  Trace trace(program_);
  for (int i = first_step; i < end_step; ++i) {
    const StepEntry& entry = program_.steps[i];
    const Step& step = steps_[i];
    if (entry.kernel == nullptr && entry.make_routine == nullptr) return i;
    for (int t = 0; t < entry.tensors.count; ++t)
      data[t] = address(program_.tensors[entry.tensors.first + t], call);
    char* scratch =
        own_scratch ? own_scratch.get() : static_cast<char*>(call.arena) + step.scratch_offset;
    at_step(entry, [&] {
      if (step.packed_offset >= 0) {
        return step.routine->run_packed(
            data.data(), reinterpret_cast<std::byte*>(scratch),
            static_cast<const std::byte*>(call.frozen) + step.packed_offset);
      }
      if (step.routine)
        return step.routine->run(data.data(), reinterpret_cast<std::byte*>(scratch));
      run_kernel(entry, step,
                 {data.data(), sizes_.integers.data() + entry.integers.first + kKernelSettings,
                  sizes_.reals.data() + entry.reals.first, call.seed},
                 scratch);
    });
    trace.record(entry, sizes_);
  }
  return end_step;
}

void Plan::run_kernel(const StepEntry& entry, const Step& step, const KernelCall& call,
                      char* scratch) const {
  const i64* settings = &sizes_.integers[entry.integers.first];
  const i64 rows = settings[kRows];
  const i64 rows_per_part = settings[kRowsPerPart];
  const i64 parts =
      rows_per_part > 0 ? ceil_div(rows, rows_per_part) : std::min<i64>(rows, step.threads);
  std::mutex mutex;
  i64 failed_part = parts;
  Fault first_fault{};
  for_each_task(step.threads, parts, [&](i64 part, int worker) {
    const Interval own = rows_per_part > 0
                             ? block_at(part * rows_per_part, rows_per_part, {0, rows})
                             : share(rows, part, parts);
    Fault fault{};
    if (entry.kernel(call, own.begin, own.end, part, scratch + (worker * settings[kScratchBytes]),
                     &fault))
      return;
    const std::scoped_lock lock(mutex);
    if (part > failed_part) return;
    failed_part = part;
    first_fault = fault;
  });
  if (failed_part < parts) throw describe(first_fault);
}

}  // namespace graphopt::runtime
