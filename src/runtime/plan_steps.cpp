// How a plan finds each step's tensors, and runs it.
#include <cstring>
#include <optional>

#include "runtime/epilogue.h"
#include "runtime/failure.h"
#include "runtime/guards.h"
#include "runtime/plan_cache.h"
#include "runtime/prologue.h"
#include "runtime/trace.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

// Steps in one replay. With more, a single tensor that moves would cost more of them their replay,
// and the GPU would wait longer for the first.
constexpr int kLongestReplay = 48;
// With fewer, launching a graph is no faster than launching its kernels.
constexpr int kShortestReplay = 3;

}  // namespace

void* Plan::address(const TensorEntry& tensor, const Call& call) const {
  if (call.packs != nullptr && tensor.storage == Storage::Arena &&
      places_[tensor.index].is_frozen) {
    const int pack = places_[tensor.index].pack;
    return pack >= 0 ? call.packs[pack] + byte_offset(tensor) : nullptr;
  }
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
        return static_cast<char*>(const_cast<void*>(constants_[tensor.index]));
      case Storage::Absent:
        break;
    }
    return nullptr;
  };
  return storage() + byte_offset(tensor);
}

i64 Plan::byte_offset(const TensorEntry& tensor) const {
  return tensor.type.count > 0 ? sizes_.integers[tensor.type.first] * (tensor.dtype_bits / 8) : 0;
}

int Plan::held_number(const TensorEntry& tensor, const Holder* holder) const {
  if (holder == nullptr || tensor.storage != Storage::Arena) return -1;
  const int held = program_.allocations[tensor.index].held;
  return held < program_.saved_held_count && !holder->lasts() ? -1 : held;
}

void Plan::run(int first_step, int end_step, const Call& call) const {
  PlanReference later;
  Call moved = call;
  std::vector<DLTensor> moved_outputs;
  for (int step = run_stage(first_step, end_step, call); step < end_step;) {
    const Sizes& known = later ? later->sizes_ : sizes_;
    const StepEntry& entry = program_.steps[step];
    const void* value =
        (later ? *later : *this).address(program_.tensors[entry.tensors.first], moved);
    std::vector<i64> symbols = known.symbols;
    std::memcpy(&symbols[program_.observations.count + known.stage], value, sizeof(i64));
    at_origin(entry.origin,
              [&] { later = cache_.obtain(std::move(symbols), known.stage + 1, context_); });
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

int Plan::run_stage(int first_step, int end_step, const Call& call) const {
  const AlignedBytes own_scratch = allocate_aligned(own_scratch_bytes_);
  size_t zero_bytes = 0;
  for (int i = 0; first_step >= program_.forward_steps && i < program_.tangents.count; ++i) {
    if (call.tangents != nullptr && is_absent(call.tangents[i]))
      zero_bytes = std::max(zero_bytes, tangents[i].storage_bytes);
  }
  const Zeros zeros(zero_bytes);
  Trace trace(program_);
  int next = first_step;
  const auto run_steps = [&] {
    const std::unique_ptr<Holder> holder(program_.open_holder != nullptr
                                             ? program_.open_holder(program_.held_count, context_)
                                             : nullptr);
    Run run{call,
            zeros,
            holder.get(),
            reinterpret_cast<std::byte*>(own_scratch.get()),
            std::vector<void*>(most_tensors_),
            std::vector<int>(holder ? most_tensors_ : 0),
            std::vector<void*>(most_tensors_)};
    while (next < end_step && program_.steps[next].make_routine != nullptr) {
      if (const int end = trace.is_on() ? next : end_of_replay(next, end_step);
          end - next >= kShortestReplay) {
        replay(std::exchange(next, end), end, run);
        continue;
      }
      const StepEntry& entry = program_.steps[next];
      trace.begin(entry);
      at_origin(entry.origin, [&] {
        find_tensors(next, run, run.data.data());
        run_step(next, run, run.data.data());
        drop_tensors(next, run);
      });
      trace.end(entry, sizes_);
      if (!steps_[next++].runs_next) continue;
      trace.begin(program_.steps[next]);
      drop_tensors(next, run);
      trace.end(program_.steps[next++], sizes_);
    }
  };
  const auto run_in_team = [&] {
    // An observer is foreign code too.
    if (!keeps_a_team_ || trace.is_observed() || Simulation::current() != nullptr ||
        first_step < program_.frozen_steps)
      return run_steps();
    device_.keep_threads(std::cref(run_steps));
  };
  device_.enter(context_, &call, std::cref(run_in_team));
  return next;
}

int Plan::end_of_replay(int first_step, int end_step) const {
  int end = first_step;
  while (replayer_ && end < std::min(end_step, first_step + kLongestReplay) &&
         steps_[end].routine->can_be_replayed())
    ++end;
  return end;
}

void Plan::replay(int first_step, int end_step, Run& run) const {
  const int first_tensor = program_.steps[first_step].tensors.first;
  const Range last = program_.steps[end_step - 1].tensors;
  std::vector<void*> addresses(last.first + last.count - first_tensor);
  addresses.push_back(run.call.arena);
  addresses.push_back(frozen_bytes > 0 ? run.call.frozen : nullptr);
  const auto data_of = [&](int step) {
    return &addresses[program_.steps[step].tensors.first - first_tensor];
  };
  for (int step = first_step; step < end_step; ++step) find_tensors(step, run, data_of(step));
  const auto queue = [&] {
    for (int step = first_step; step < end_step; ++step)
      at_origin(program_.steps[step].origin, [&] { run_step(step, run, data_of(step)); });
  };
  replayer_->run(first_step, addresses, std::cref(queue));
  for (int step = first_step; step < end_step; ++step) drop_tensors(step, run);
}

std::span<const TensorEntry> Plan::tensors_of(int step) const {
  const Range range = program_.steps[step].tensors;
  return {program_.tensors.data + range.first, static_cast<size_t>(range.count)};
}

void Plan::find_tensors(int step, Run& run, void** data) const {
  const std::span tensors = tensors_of(step);
  run.zero_slots = 0;
  for (size_t t = 0; t < tensors.size(); ++t) {
    const int number = held_number(tensors[t], run.holder);
    if (run.holder != nullptr) run.held[t] = number;
    if (tensors[t].storage == Storage::Tangent && is_absent(run.call.tangents[tensors[t].index])) {
      data[t] = run.zeros.data();
      if (t < 64) run.zero_slots |= uint64_t{1} << t;
      continue;
    }
    if (number < 0) {
      data[t] = address(tensors[t], run.call);
      continue;
    }
    const AllocationEntry& allocation = program_.allocations[tensors[t].index];
    data[t] =
        allocation.first_step == step && steps_[step].routine->brings_storage()
            ? nullptr
            : run.holder->hold(number, sizes_.integers[allocation.bytes]) + byte_offset(tensors[t]);
  }
}

void Plan::run_step(int index, Run& run, void* const* data) const {
  const Step& step = steps_[index];
  if (step.is_deferred) return;
  std::byte* scratch = run.own_scratch != nullptr
                           ? run.own_scratch
                           : static_cast<std::byte*>(run.call.arena) + step.scratch_offset;
  if (run.holder != nullptr && step.routine->brings_storage()) {
    return step.routine->run_holding(data, run.held.data(), *run.holder);
  }
  Extras extras{.packed = packed_for(index, run.call), .zero_slots = run.zero_slots};
  std::optional<Prologue> prologue;
  if (step.prologue >= 0) extras.prologue = &prologue.emplace(prologue_of(index, run));
  if (!step.runs_next) return step.routine->run_with(data, scratch, extras);
  find_tensors(index + 1, run, run.epilogue_data.data());
  const Epilogue epilogue(*steps_[index + 1].routine, run.epilogue_data.data());
  extras.epilogue = &epilogue;
  step.routine->run_with(data, scratch, extras);
}

void Plan::drop_tensors(int step, const Run& run) const {
  if (run.holder == nullptr) return;
  for (const TensorEntry& tensor : tensors_of(step)) {
    const int number = held_number(tensor, run.holder);
    if (number >= 0 && program_.allocations[tensor.index].last_step == step)
      run.holder->drop(number);
  }
}

}  // namespace graphopt::runtime
