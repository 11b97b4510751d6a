#include "runtime/instance.h"

#include <algorithm>
#include <cstring>

#include "runtime/failure.h"
#include "runtime/guards.h"
#include "runtime/program.h"
#include "runtime/tensor_files.h"

namespace graphopt::runtime {
namespace {

[[noreturn]] void refuse(const std::string& message) {
  throw Failure(GRAPHOPT_BAD_ARGUMENT, message);
}

void check_type(const Slot& slot, const DLTensor& given) {
  const DLTensor own = slot.tensor_at(nullptr);
  const std::string wanted = describe_type(own.dtype, sizes_of(own));
  const std::string found = describe_type(given.dtype, sizes_of(given));
  if (found != wanted || given.dtype.lanes != 1)
    refuse("'" + std::string(slot.port->name) + "' must be " + wanted + ", but is " + found);
}

// Says which file an error is about. What is wrong with the file itself is the caller's fault.
template <class Action>
void about_file(const char* verb, const std::filesystem::path& path, const Action& action) {
  const std::string context = std::string("cannot ") + verb + " " + path.string() + ": ";
  try {
    action();
  } catch (const std::system_error& error) {
    throw Failure(GRAPHOPT_FAILED, context + error.code().message());
  } catch (const std::invalid_argument& error) {
    refuse(context + error.what());
  } catch (const Failure& error) {
    refuse(context + error.what());
  }
}

}  // namespace

DLTensor Slot::tensor_at(void* data) const {
  return {data,
          {kDLCPU, 0},
          port->rank,
          port->dtype,
          const_cast<int64_t*>(port->example_shape),
          const_cast<int64_t*>(port->example_strides),
          0};
}

size_t Slot::bytes() const { return span_bytes(tensor_at(nullptr)); }

Slots::Slots(std::span<const graphopt_library* const> entries) {
  for (const graphopt_library* entry : entries) {
    auto& inputs = of_entry[entry];
    for (int i = 0; i < entry->input_count; ++i) {
      const graphopt_port& port = entry->inputs[i];
      if ((port.flags & (GRAPHOPT_PARAMETER | GRAPHOPT_BUFFER)) == 0) continue;
      const auto [found, is_new] = by_name.try_emplace(port.name, all.size());
      if (is_new) all.push_back({&port, entry->weights != nullptr ? entry->weights[i] : nullptr});
      Slot& slot = all[found->second];
      slot.is_state |= (port.flags & (GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD)) != 0 ||
                       found->first == kLearningRates;
      slot.is_frozen |= (port.flags & GRAPHOPT_FROZEN) != 0;
      inputs.emplace_back(i, found->second);
    }
  }
}

size_t Slots::named(std::string_view name) const {
  const auto found = by_name.find(name);
  if (found == by_name.end())
    refuse("the library has no parameter or buffer named '" + std::string(name) + "'");
  return found->second;
}

Instance::Instance(const Slots& slots) : slots_(slots), state_(slots.all.size()) {
  for (const Slot& slot : slots.all)
    values_.push_back({{Pages(), static_cast<std::byte*>(const_cast<void*>(slot.stored))}, true});
  packs_ = new_packs();
}

Instance::Instance(const Instance& other)
    : graphopt_instance(other),
      slots_(other.slots_),
      values_(other.values_),
      state_(values_.size()),
      packs_(other.packs_),
      has_state_(true) {
  for (size_t slot = 0; slot < values_.size(); ++slot) {
    if (!slots_.all[slot].is_state) continue;
    state_[slot] = allocate_pages(slots_.all[slot].bytes());
    write_state(slot, other.has_state_ ? Value{other.state_[slot]} : values_[slot]);
  }
}

std::shared_ptr<Packs> Instance::new_packs() const {
  std::unordered_set<const void*> mapped;
  for (const Value& value : values_) {
    if (value.is_mapped) mapped.insert(value.data.get());
  }
  return std::make_shared<Packs>(std::move(mapped));
}

void Instance::write_state(size_t slot, const Value& value) {
  if (!value.data) return;
  const size_t bytes = slots_.all[slot].bytes();
  std::memcpy(state_[slot].get(), value.data.get(), bytes);
  if (value.is_mapped) evict({value.data.get(), bytes});
}

DLTensor Instance::tensor(size_t slot) const {
  const Slot& about = slots_.all[slot];
  if (!values_[slot].data) {
    refuse("'" + std::string(about.port->name) +
           "' has no value: load it, or export the model with weights=True");
  }
  return about.tensor_at((about.is_state ? state_[slot] : values_[slot].data).get());
}

Packs* Instance::bind(const graphopt_library* entry, DLTensor* inputs) const {
  const auto found = slots_.of_entry.find(entry);
  if (found == slots_.of_entry.end()) refuse("that entry point is not of this library");
  for (const auto& [input, slot] : found->second) inputs[input] = tensor(slot);
  return packs_.get();
}

DLTensor Instance::get(std::string_view name) const { return tensor(slots_.named(name)); }

Instance::Value Instance::value_from(size_t slot, const DLTensor& given) const {
  Value copy{allocate_pages(slots_.all[slot].bytes())};
  copy_elements(given, slots_.all[slot].tensor_at(copy.data.get()));
  return copy;
}

void Instance::replace(const std::map<size_t, Value>& values) {
  bool changes_packs = false;
  for (const auto& [slot, value] : values) {
    if (state_[slot]) write_state(slot, value);
    if (!state_[slot] || !values_[slot].data) values_[slot] = value;
    changes_packs |= slots_.all[slot].is_frozen;
  }
  if (changes_packs) packs_ = new_packs();
}

void Instance::set(std::string_view name, const DLTensor& value) {
  const size_t slot = slots_.named(name);
  if (value.device.device_type != kDLCPU || value.ndim < 0) refuse("the value is no CPU tensor");
  check_type(slots_.all[slot], value);
  if (value.data == nullptr && slots_.all[slot].bytes() > 0) refuse("the value has no memory");
  replace({{slot, value_from(slot, value)}});
}

void Instance::load(const std::filesystem::path& path) {
  about_file("load", path, [&] {
    std::map<size_t, Value> values;
    std::string unknown;
    for (auto& [name, held] : map_tensors(path)) {
      const auto found = slots_.by_name.find(name);
      if (found == slots_.by_name.end()) {
        if (unknown.empty()) unknown = name;
        continue;
      }
      if (!held.dtype) refuse("'" + name + "' has a dtype that no graph can have");
      const Slot& slot = slots_.all[found->second];
      const DLTensor given{held.data.get(),
                           {kDLCPU, 0},
                           static_cast<int32_t>(held.sizes.size()),
                           *held.dtype,
                           held.sizes.data(),
                           nullptr,
                           0};
      check_type(slot, given);
      const bool can_stay = have_same_layout(given, slot.tensor_at(nullptr)) &&
                            reinterpret_cast<uintptr_t>(given.data) % (given.dtype.bits / 8) == 0;
      values[found->second] = can_stay ? Value{held.data, true} : value_from(found->second, given);
    }
    if (values.empty() && unknown.empty()) refuse("it has no tensors");
    // A checkpoint may hold more than the graph uses, or only a part. Both at once is a misnaming.
    for (size_t slot = 0; !unknown.empty() && slot < slots_.all.size(); ++slot) {
      const graphopt_port& port = *slots_.all[slot].port;
      if (!values.contains(slot) && ((port.flags & GRAPHOPT_PARAMETER) != 0 || values.empty()))
        refuse("it lacks '" + std::string(port.name) + "', and has names such as '" + unknown +
               "'");
    }
    replace(values);
  });
}

void Instance::save(const std::filesystem::path& path, bool only_state,
                    std::filesystem::perms allowed) const {
  about_file("save", path, [&] {
    std::map<std::string, DLTensor> tensors;
    for (const auto& [name, slot] : slots_.by_name) {
      if (!only_state || slots_.all[slot].is_state) tensors.emplace(name, tensor(slot));
    }
    write_tensors(path, tensors, allowed);
  });
  for (size_t slot = 0; slot < values_.size(); ++slot) {
    if (values_[slot].is_mapped && values_[slot].data && slots_.all[slot].is_frozen)
      evict({values_[slot].data.get(), slots_.all[slot].bytes()});
  }
}

void Instance::reset() {
  for (size_t slot = 0; slot < values_.size(); ++slot) {
    if (state_[slot]) write_state(slot, values_[slot]);
  }
}

}  // namespace graphopt::runtime
