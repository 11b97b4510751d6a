#include "runtime/plan.h"

#include <algorithm>
#include <utility>

#include "runtime/arena.h"
#include "runtime/failure.h"
#include "runtime/guards.h"
#include "runtime/plan_cache.h"
#include "runtime/staged_inputs.h"
#include "runtime/work.h"

namespace graphopt::runtime {
Plan::Plan(const Program& program, Sizes sizes, int context, PlanCache& cache)
    : graphopt_plan{},
      program_(program),
      device_(program.device()),
      cache_(cache),
      sizes_(std::move(sizes)),
      context_(context),
      steps_(program.steps.count) {
  const int stage = sizes_.stage;
  const int end =
      stage < program.late_steps.count ? program.late_steps[stage] : program.steps.count;
  check_tensor_bytes();
  device_.enter(context, nullptr, [&] {
    for (const ConstantEntry& constant : program.constants)
      constants_.push_back(device_.address_of(constant));
    for (int i = stage > 0 ? program.late_steps[stage - 1] + 1 : 0; i < end; ++i) {
      const StepEntry& entry = program.steps[i];
      most_tensors_ = std::max(most_tensors_, entry.tensors.count);
      at_origin(entry.origin, [&] { steps_[i].routine = make_routine(entry); });
    }
  });
  merge_steps();
  if (program.replays) replayer_ = device_.make_replayer();
  keeps_a_team_ = gains_from_a_team();
  lay_out_memory();
  outputs = (output_layouts_ = layouts(program.outputs, Storage::Output)).data();
  tangents = (tangent_layouts_ = layouts(program.tangents, Storage::Tangent)).data();
  gradients = (gradient_layouts_ = layouts(program.gradients, Storage::Gradient)).data();
  for (const TensorEntry& tensor : program.saved)
    saved_.emplace_back(without_data(tensor)).byte_offset += places_[tensor.index].offset;
  saved = saved_.data();
}

// This comes before the routines are made, since they compute with their operands' sizes.
void Plan::check_tensor_bytes() const {
  std::vector<ArenaBlock> blocks;
  for (const AllocationEntry& allocation : program_.allocations)
    blocks.push_back({sizes_.integers[allocation.bytes]});
  for (const Table<PortEntry>& ports : {program_.outputs, program_.gradients}) {
    for (const PortEntry& port : ports) {
      if (port.tensor.storage != Storage::Input)
        blocks.push_back({sizes_.integers[port.storage_bytes]});
    }
  }
  if (!is_addressable(blocks)) sizes_.refuse(program_, "the memory for the tensors");
}

// It takes many short steps, of which some are long enough for threads.
bool Plan::gains_from_a_team() const {
  constexpr double kFlopsPerByte = 16;
  constexpr double kLeastBytes = 1 << 22;        // in all: about a tenth of a millisecond
  constexpr double kMostBytesPerStep = 1 << 22;  // on average
  constexpr int kFewestSteps = 16;
  double bytes = 0;
  for (int i = program_.frozen_steps; i < program_.steps.count; ++i) {
    if (!steps_[i].routine || steps_[i].routine->calls_out()) return false;
    const i64* cost = &sizes_.integers[program_.steps[i].cost];
    bytes += (static_cast<double>(cost[0]) / kFlopsPerByte) + static_cast<double>(cost[1]);
  }
  const int steps = program_.steps.count - program_.frozen_steps;
  return device_.is_host() && context_ > 1 && steps >= kFewestSteps && bytes >= kLeastBytes &&
         bytes <= kMostBytesPerStep * steps;
}

void Plan::lay_out_memory() {
  const i64 start =
      round_up(static_cast<i64>(sizeof(ArenaHeader) + (sizes_.symbols.size() * sizeof(i64))),
               GRAPHOPT_ARENA_ALIGNMENT);
  record_bytes = device_.is_host() ? 0 : start;
  header_bytes = device_.is_host() ? start : 0;
  i64 frozen_end = start;
  const auto freeze_bytes = [&](i64 bytes) {
    return std::exchange(frozen_end, frozen_end + round_up(bytes, GRAPHOPT_ARENA_ALIGNMENT));
  };
  std::vector<ArenaBlock> blocks;
  for (const auto& [bytes, first_step, last_step, held, heir] : program_.allocations) {
    const bool is_frozen = first_step < program_.frozen_steps && last_step >= program_.frozen_steps;
    places_.push_back({is_frozen ? freeze_bytes(sizes_.integers[bytes]) : 0, is_frozen});
    blocks.push_back({is_frozen || held >= 0 ? 0 : sizes_.integers[bytes], first_step, last_step});
  }
  hold_for_prologues(blocks);
  for (int i = 0; i < program_.steps.count; ++i) {
    Step& step = steps_[i];
    i64 scratch = step.routine ? static_cast<i64>(step.routine->scratch_bytes()) : 0;
    if (program_.late_steps.count > 0)
      own_scratch_bytes_ = std::max(own_scratch_bytes_, std::exchange(scratch, 0));
    blocks.push_back({scratch, i, i});
  }
  if (!is_addressable(blocks)) sizes_.refuse(program_, "the arena");
  list_packs(frozen_end);
  arena_bytes = arena_bytes_without_held = start + place_blocks(blocks);
  for (size_t i = 0; i < places_.size(); ++i) {
    if (!places_[i].is_frozen) places_[i].offset = start + blocks[i].offset;
    const AllocationEntry& allocation = program_.allocations[static_cast<i64>(i)];
    if (allocation.held < 0 || allocation.held >= program_.saved_held_count) continue;
    places_[i].offset = static_cast<i64>(arena_bytes);
    arena_bytes += round_up(sizes_.integers[allocation.bytes], GRAPHOPT_ARENA_ALIGNMENT);
  }
  for (size_t i = 0; i < steps_.size(); ++i)
    steps_[i].scratch_offset = start + blocks[places_.size() + i].offset;

  std::vector<ArenaBlock> guests = gradient_blocks();
  for (const AllocationEntry& allocation : program_.allocations) {
    if (allocation.heir >= 0) guests[allocation.heir].bytes = 0;
  }
  place_in_gaps(guests, blocks, static_cast<i64>(arena_bytes_without_held) - start);
  for (const ArenaBlock& guest : guests)
    gradient_offsets_.push_back(guest.offset < 0 ? -1 : start + guest.offset);
  for (int i = 0; i < program_.allocations.count; ++i) {
    if (const int heir = program_.allocations[i].heir; heir >= 0)
      gradient_offsets_[heir] = places_[i].offset;
  }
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
      if (tensor.storage == Storage::Gradient)
        blocks[tensor.index].first_step = i > 0 && steps_[i - 1].runs_next ? i - 1 : i;
    }
  }
  return blocks;
}

void Plan::release() const {
  if (--references_ == 0) delete this;
}

RoutinePointer Plan::make_routine(const StepEntry& entry) const {
  constexpr i64 kWidestLoad = 16;  // of a GPU, in bytes
  const auto integers =
      std::span(sizes_.integers).subspan(entry.integers.first, entry.integers.count);
  const auto reals = std::span(sizes_.reals).subspan(entry.reals.first, entry.reals.count);
  RoutineSpec spec{.description = {.integers = {integers.begin(), integers.end()},
                                   .reals = {reals.begin(), reals.end()},
                                   .text = entry.text},
                   .threads = device_.is_host() ? context_ : 1,
                   .subprograms = program_.subprograms.data,
                   .device = device_.place_of(context_),
                   .step = &entry};
  for (int i = 0; i < entry.tensors.count; ++i) {
    const TensorEntry& tensor = program_.tensors[entry.tensors.first + i];
    Operand& operand = spec.description.tensors.emplace_back();
    if (tensor.type.count == 0) continue;
    const ConcreteType type = sizes_.of(tensor);
    operand = {true,
               type.dtype,
               {type.sizes.begin(), type.sizes.end()},
               {type.strides.begin(), type.strides.end()},
               tensor.is_frozen};
    operand.is_tangent = tensor.storage == Storage::Tangent;
    operand.is_aligned = tensor.storage == Storage::Arena && byte_offset(tensor) % kWidestLoad == 0;
  }
  return entry.make_routine(spec);
}

DLTensor Plan::without_data(const TensorEntry& tensor) {
  const ConcreteType type = sizes_.of(tensor);
  const auto rank = static_cast<int32_t>(type.sizes.size());
  i64* shape = sizes_.integers.data() + tensor.type.first + 1;
  return {nullptr,
          device_.place_of(context_),
          rank,
          type.dtype,
          shape,
          shape + rank,
          static_cast<uint64_t>(type.offset * type.element_bytes())};
}

std::vector<graphopt_layout> Plan::layouts(Table<PortEntry> ports, Storage own) {
  std::vector<graphopt_layout> result;
  for (const PortEntry& port : ports) {
    graphopt_layout layout{without_data(port.tensor), GRAPHOPT_OWN_STORAGE, port.tensor.index,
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

// Checks the tensors that have storage of their own and all of `flags`. Returns those that must be
// copied to get their ports' strides.
std::vector<int> Plan::check(Table<PortEntry> ports, const DLTensor* tensors, const char* role,
                             Storage own, unsigned flags) const {
  std::vector<int> others;
  for (int i = 0; i < ports.count; ++i) {
    const PortEntry& port = ports[i];
    if ((port.flags & flags) != flags || port.tensor.storage != own || port.tensor.index != i)
      continue;
    if (own == Storage::Tangent && device_.is_host() && tensors != nullptr && is_absent(tensors[i]))
      continue;
    if (tensors == nullptr ||
        (tensors[i].data == nullptr && std::ranges::count(sizes_.of(port.tensor).sizes, 0) == 0)) {
      throw Failure(GRAPHOPT_BAD_ARGUMENT, std::string(role) + "'" + port.name + "' has no memory");
    }
    if (!check_tensor(program_, sizes_, port, tensors[i], role)) others.push_back(i);
    if (const DLDevice place = tensors[i].device;
        place.device_type != kDLCPU && place.device_id != context_) {
      throw Failure(GRAPHOPT_BAD_ARGUMENT, std::string(role) + "'" + port.name + "' is on GPU " +
                                               std::to_string(place.device_id) + ", not on GPU " +
                                               std::to_string(context_));
    }
  }
  return others;
}

ArenaHeader* Plan::header_of(const graphopt_call& call) const {
  if (!device_.is_host() && call.record == nullptr)
    throw Failure(GRAPHOPT_BAD_ARGUMENT, "a call on a GPU needs its record");
  return static_cast<ArenaHeader*>(device_.is_host() ? call.arena : call.record);
}

void* Plan::frozen_header_of(const graphopt_call& call) const {
  return device_.is_host() ? call.frozen : cache_.header_for(call.frozen);
}

void Plan::start_header(void* memory) const {
  auto* header = static_cast<ArenaHeader*>(memory);
  *header = {program_.identity, context_, sizes_.stage, 0};
  std::ranges::copy(sizes_.symbols, reinterpret_cast<i64*>(header + 1));
}

bool Plan::is_filled(const void* memory) const {
  const auto* header = static_cast<const ArenaHeader*>(memory);
  return header != nullptr && header->identity == program_.identity &&
         header->context == context_ && header->stage == sizes_.stage && header->is_filled == 1 &&
         std::ranges::equal(sizes_.symbols, std::span(reinterpret_cast<const i64*>(header + 1),
                                                      sizes_.symbols.size()));
}

void Plan::forward(const graphopt_call& given, Packs* packs) const {
  if (packs != nullptr && !device_.is_host())
    throw Failure(GRAPHOPT_BAD_ARGUMENT, "on a GPU, call freeze and forward");
  if (packs == nullptr && frozen_bytes > 0 && !is_filled(frozen_header_of(given)))
    throw Failure(GRAPHOPT_BAD_ARGUMENT,
                  "this library's weights are frozen: call freeze first, with this plan");
  Call call{given};
  const std::vector<int> others = check_inputs(call, 0);
  check(program_.outputs, call.outputs, "", Storage::Output, 0);
  check_overlap(program_, call.inputs, GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD);
  const StagedInputs staged(program_, sizes_, others, GRAPHOPT_MUTATED, call);
  Packs::Places places;
  if (packs != nullptr) {
    places = packs->obtain(
        packs_, [&](const Packs::Places& missing) { fill_packs(call, *packs, missing); });
    call.packs = places.data();
  }
  start_header(header_of(call));
  run(program_.frozen_steps, program_.forward_steps, call);
  header_of(call)->is_filled = 1;
}

void Plan::backward(const graphopt_call& given) const {
  Call call{given};
  if (!program_.has_backward) throw Failure(GRAPHOPT_BAD_ARGUMENT, "this library has no backward");
  if (!is_filled(header_of(call))) {
    throw Failure(
        GRAPHOPT_BAD_ARGUMENT,
        "the arena does not hold what a forward call with this plan saved; backward uses that up");
  }
  const std::vector<int> others = check_inputs(call, GRAPHOPT_SAVED);
  check(program_.outputs, call.outputs, "", Storage::Output, GRAPHOPT_SAVED);
  check(program_.tangents, call.tangents, "", Storage::Tangent, 0);
  check(program_.gradients, call.gradients, "", Storage::Gradient, 0);
  const StagedInputs staged(program_, sizes_, others, GRAPHOPT_MUTATED_IN_BACKWARD, call);
  header_of(call)->is_filled = 0;
  run(program_.forward_steps, program_.steps.count, call);
}

}  // namespace graphopt::runtime
