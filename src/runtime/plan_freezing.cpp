// What a plan computes and packs from its frozen inputs, and where that is kept.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <unordered_map>

#include "runtime/failure.h"
#include "runtime/guards.h"
#include "runtime/plan_cache.h"
#include "runtime/staged_inputs.h"
#include "runtime/strided.h"
#include "runtime/work.h"

namespace graphopt::runtime {

void Plan::list_packs(i64 start) {
  std::unordered_map<u64, int> numbers;
  i64 end = start;
  const auto number_of = [&](Pack pack, PackSource source) {
    const auto [entry, is_new] = numbers.try_emplace(pack.key, static_cast<int>(packs_.size()));
    if (!is_new) return entry->second;
    if (source.step >= 0) {
      source.offset = end;
      end += round_up(static_cast<i64>(pack.bytes), GRAPHOPT_ARENA_ALIGNMENT);
    }
    packs_.push_back(pack);
    pack_sources_.push_back(source);
    return entry->second;
  };
  for (int i = program_.frozen_steps; i < program_.steps.count; ++i) {
    const PackedForm form = steps_[i].routine ? steps_[i].routine->packed_form() : PackedForm();
    const std::span tensors = tensors_of(i);
    if (form.bytes > 0) steps_[i].pack = number_of({key_of(form, tensors), form.bytes}, {i});
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      const TensorEntry& tensor = tensors[slot];
      if (tensor.storage != Storage::Arena || !places_[tensor.index].is_frozen ||
          (form.bytes > 0 && slot == form.operand))
        continue;
      Place& place = places_[tensor.index];
      const size_t bytes = sizes_.integers[program_.allocations[tensor.index].bytes];
      place.pack = number_of(
          {KeyText().add(cache_.frozen_keys(sizes_).of_storage(tensor), bytes).key(), bytes},
          {.offset = place.offset});
    }
  }
  frozen_bytes = !packs_.empty() || program_.frozen_steps > 0 ? end : 0;
}

u64 Plan::key_of(const PackedForm& form, std::span<const TensorEntry> tensors) const {
  const FrozenKeys& keys = cache_.frozen_keys(sizes_);
  const TensorEntry& operand = tensors[form.operand];
  KeyText text;
  text.add(keys.of_storage(operand), byte_offset(operand), form.bytes)
      .add_all<char>(form.algorithm)
      .add_all<int64_t>(form.layout);
  for (size_t slot = 0; form.uses_other_operands && slot < tensors.size(); ++slot) {
    if (tensors[slot].is_frozen) keys.describe(tensors[slot], sizes_, text.add(slot));
  }
  return text.key();
}

void Plan::prepack(int step, const Call& call, std::byte* packed) const {
  std::vector<void*> data;
  for (const TensorEntry& tensor : tensors_of(step))
    data.push_back(tensor.is_frozen ? address(tensor, call) : nullptr);
  device_.enter(context_, &call, [&] {
    steps_[step].routine->prepack(
        data.data(), static_cast<std::byte*>(call.arena) + steps_[step].scratch_offset, packed);
  });
}

const std::byte* Plan::packed_for(int step, const Call& call) const {
  const int pack = steps_[step].pack;
  if (pack < 0) return nullptr;
  return call.packs != nullptr ? call.packs[pack]
                               : static_cast<std::byte*>(call.frozen) + pack_sources_[pack].offset;
}

void Plan::freeze(const graphopt_call& given) const {
  if (frozen_bytes == 0) return;
  if (given.frozen == nullptr ||
      reinterpret_cast<uintptr_t>(given.frozen) % GRAPHOPT_ARENA_ALIGNMENT != 0)
    throw Failure(GRAPHOPT_BAD_ARGUMENT, "the frozen memory is null, or not aligned to 64 bytes");
  Call call{given};
  const StagedInputs staged(program_, sizes_, check_inputs(call, GRAPHOPT_FROZEN), 0, call);
  start_header(frozen_header_of(call));
  run(0, program_.frozen_steps, call);
  for (const auto& [step, offset] : pack_sources_) {
    if (step >= 0) prepack(step, call, static_cast<std::byte*>(call.frozen) + offset);
  }
  static_cast<ArenaHeader*>(frozen_header_of(call))->is_filled = 1;
}

void Plan::fill_packs(Call call, const Packs& packs, const Packs::Places& missing) const {
  const auto set_aside = [&](const TensorEntry& tensor) {
    if (tensor.storage != Storage::Input) return;
    const DLTensor& input = call.inputs[tensor.index];
    packs.set_aside({reinterpret_cast<const std::byte*>(first_element(input)), span_bytes(input)});
  };
  // Only the tensors that frozen steps compute are written here, and most are only packed.
  const Pages computed = allocate_pages(frozen_bytes);
  call.frozen = computed.get();
  run(0, program_.frozen_steps, call);
  for (int step = 0; step < program_.frozen_steps; ++step)
    std::ranges::for_each(tensors_of(step), set_aside);
  // The largest go first, since each is resident twice while it is packed.
  std::vector<size_t> order(missing.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t i) { return packs_[i].bytes; });
  for (const size_t i : order) {
    if (missing[i] == nullptr) continue;
    const auto [step, offset] = pack_sources_[i];
    if (step < 0) {
      std::memcpy(missing[i], computed.get() + offset, packs_[i].bytes);
    } else {
      prepack(step, call, missing[i]);
      std::ranges::for_each(tensors_of(step), set_aside);
    }
  }
  // Reading one weight maps parts of its neighbours too.
  for (const PortEntry& input : program_.inputs) set_aside(input.tensor);
}

}  // namespace graphopt::runtime
