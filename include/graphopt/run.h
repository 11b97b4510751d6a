// Calls a compiled library for the CPU. It is all in headers, and needs only C++20 and -ldl.
#pragma once

#include <dlfcn.h>
#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <shared_mutex>
#include <string_view>

#include "graphopt/run_tensor.h"

namespace graphopt::run {

using Tensors = std::map<std::string, Tensor, std::less<>>;

struct Differentiated {
  std::vector<Tensor> outputs;
  Tensors gradients;  ///< by the name of their input
};

/// A library's weights, and a state of its own. Threads may share one: calls that write no state
/// run side by side, and the others one at a time. Every failure is an Error.
class Instance {
 public:
  explicit Instance(const std::filesystem::path& library) : Instance(open(library)) {}
  /// For a library that the program is linked to: `Instance(graphopt_entry())`.
  explicit Instance(const graphopt_library* library)
      : Instance(Library(library, [](const graphopt_library*) {})) {}

  /// The copy shares the weights, and starts from the same state.
  Instance(const Instance& other) : library_(other.library_) {
    const std::shared_lock lock(other.values_mutex_);
    if (has_instances()) check(library_->open_instance, other.instance_, &instance_);
    for (const auto& [name, tensor] : other.own_state_) own_state_.emplace(name, tensor.clone());
  }
  Instance& operator=(const Instance&) = delete;
  ~Instance() {
    if (instance_ != nullptr) library_->close_instance(instance_);
  }

  /// Calls the first entry point. The results are row-major, and own their memory.
  std::vector<Tensor> operator()(const Tensors& arguments) { return call("", arguments); }

  std::vector<Tensor> call(std::string_view entry_point, const Tensors& arguments) {
    return run(entry(entry_point), arguments, nullptr).outputs;
  }

  /// Runs forward and backward. There is a tangent for each output that is differentiable; or none,
  /// and then they are all ones, as a loss's is.
  Differentiated differentiate(std::string_view entry_point, const Tensors& arguments,
                               const std::vector<Tensor>& tangents = {}) {
    return run(entry(entry_point), arguments, &tangents);
  }

  /// A copy of a parameter or a buffer.
  [[nodiscard]] Tensor get(const std::string& name) const {
    const std::shared_lock lock(values_mutex_);
    DLTensor tensor{};
    check(with_instances().get_tensor, instance_, name.c_str(), &tensor);
    return Tensor(tensor).clone();
  }
  void set(const std::string& name, const Tensor& value) {
    const DLTensor described = value.described();
    change(with_instances().set_tensor, name.c_str(), &described);
  }
  /// These three take safetensors files.
  void load(const std::filesystem::path& file) {
    change(with_instances().load_tensors, file.c_str());
  }
  void save(const std::filesystem::path& file) const { write(file, false); }
  void save_state(const std::filesystem::path& file) const { write(file, true); }
  /// Gives the state its stored values again.
  void reset() { change(with_instances().reset_state); }
  /// Makes the random numbers of the calls from here on repeatable.
  void seed(uint64_t value) {
    const std::scoped_lock lock(spares_mutex_);
    seeds_.seed(value);
  }

  /// Its ports and its functions. An empty name means the first.
  [[nodiscard]] const graphopt_library& entry(std::string_view name = "") const {
    if (name.empty()) return *library_;
    std::string names;
    for (const auto* entry : std::span(with_instances().entries, library_->entry_count)) {
      if (entry->name == name) return *entry;
      names += std::string(names.empty() ? "" : ", ") + entry->name;
    }
    throw Error("there is no entry point '" + std::string(name) + "', only " + names);
  }

 private:
  using Library = std::shared_ptr<const graphopt_library>;
  using Plan = std::unique_ptr<const graphopt_plan, void (*)(const graphopt_plan*)>;

  struct Arena {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };

  explicit Instance(Library library) : library_(std::move(library)) {
    if (library_->device_type != kDLCPU) throw Error("the library is not for the CPU");
    if (has_instances()) check(library_->open_instance, nullptr, &instance_);
  }

  // dlopen gives the library that it has loaded by a name, even if another file now has that name.
  // So the path spells out the file's inode number, in parts that lead nowhere else.
  static std::string name_of_this_file(const std::filesystem::path& file) {
    struct stat status{};
    if (stat(file.c_str(), &status) != 0) return std::filesystem::absolute(file);
    std::string name;
    for (auto bits = status.st_ino; bits != 0; bits /= 2) name += bits % 2 == 0 ? "/." : "//.";
    return name + std::filesystem::canonical(file).string();
  }

  static Library open(const std::filesystem::path& file) {
    void* opened = dlopen(name_of_this_file(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (opened == nullptr) {
      const std::string_view reason = dlerror();
      throw Error(
          std::string(reason.substr(std::max<size_t>(reason.find_first_not_of("/."), 1) - 1)),
          GRAPHOPT_FAILED);
    }
    const std::shared_ptr<void> handle(opened, dlclose);
    const auto entry =
        reinterpret_cast<graphopt_entry_function>(dlsym(opened, GRAPHOPT_ENTRY_NAME));
    if (entry == nullptr) throw Error(file.string() + " is not a library that graphopt compiled");
    return {handle, entry()};
  }

  template <class Function, class... Arguments>
  static void check(Function function, Arguments... arguments) {
    graphopt_error error;
    if (const graphopt_status status = function(arguments..., &error); status != GRAPHOPT_OK)
      throw Error(error.message, status);
  }

  [[nodiscard]] bool has_instances() const {
    return library_->abi_version >= GRAPHOPT_ABI_HAS_INSTANCES;
  }
  [[nodiscard]] const graphopt_library& with_instances() const {
    if (!has_instances()) throw Error("this library is too old for that; compile it again");
    return *library_;
  }

  template <class Function, class... Arguments>
  void change(Function function, Arguments... arguments) {
    const std::scoped_lock lock(values_mutex_);
    check(function, instance_, arguments...);
  }

  void write(const std::filesystem::path& file, bool only_state) const {
    const std::shared_lock lock(values_mutex_);
    check(with_instances().save_tensors, instance_, file.c_str(), only_state ? 1 : 0);
  }

  static bool is_held(const graphopt_port& port) {
    return (port.flags & (GRAPHOPT_PARAMETER | GRAPHOPT_BUFFER)) != 0;
  }
  static bool is_written_state(const graphopt_port& port) {
    return is_held(port) && (port.flags & (GRAPHOPT_MUTATED | GRAPHOPT_MUTATED_IN_BACKWARD)) != 0;
  }

  // For a library without instances.
  DLTensor stored_input(const graphopt_port& port, const void* stored) {
    const DLTensor tensor{const_cast<void*>(stored),
                          {kDLCPU, 0},
                          port.rank,
                          port.dtype,
                          const_cast<int64_t*>(port.example_shape),
                          const_cast<int64_t*>(port.example_strides),
                          0};
    if (!is_written_state(port)) return tensor;
    if (!own_state_.contains(port.name)) own_state_.emplace(port.name, Tensor(tensor).clone());
    return own_state_.find(port.name)->second.described();
  }

  std::vector<DLTensor> bind(const graphopt_library& entry, const Tensors& arguments,
                             graphopt_packs** packs) {
    std::vector<DLTensor> inputs(entry.input_count);
    if (has_instances()) check(entry.bind_instance, instance_, &entry, inputs.data(), packs);
    std::vector<std::string_view> names;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const graphopt_port& port = entry.inputs[i];
      if (has_instances() && is_held(port)) continue;
      if (entry.weights != nullptr && entry.weights[i] != nullptr) {
        inputs[i] = stored_input(port, entry.weights[i]);
        continue;
      }
      const auto found = arguments.find(names.emplace_back(port.name));
      if (found == arguments.end())
        throw Error(std::string("the argument '") + port.name + "' is missing: " + port.type);
      inputs[i] = found->second.described();
    }
    for (const auto& [name, tensor] : arguments) {
      if (std::ranges::count(names, name) == 0) throw Error("'" + name + "' is not an argument");
    }
    return inputs;
  }

  // A call takes the arena that another has left, so that a steady one allocates none.
  Arena take_arena(size_t bytes, uint64_t& seed) {
    Arena arena;
    {
      const std::scoped_lock lock(spares_mutex_);
      seed = seeds_();
      if (!spares_.empty()) {
        arena = std::move(spares_.back());
        spares_.pop_back();
      }
    }
    if (arena.bytes >= bytes) return arena;
    arena = {};
    return {Tensor::allocate(bytes), bytes};
  }

  // Returns each one's storage.
  static std::vector<std::shared_ptr<void>> allocate(std::span<const graphopt_layout> layouts,
                                                     std::vector<DLTensor>& tensors) {
    std::vector<std::shared_ptr<void>> storages;
    for (const graphopt_layout& layout : layouts) {
      std::shared_ptr<void> storage;
      if (layout.storage == GRAPHOPT_OWN_STORAGE) storage = Tensor::allocate(layout.storage_bytes);
      if (layout.storage == GRAPHOPT_OUTPUT_STORAGE) storage = storages[layout.owner];
      tensors.emplace_back(layout.tensor).data = storage.get();
      storages.push_back(std::move(storage));
    }
    return storages;
  }

  static Tensor result(const graphopt_layout& layout, const std::shared_ptr<void>& storage,
                       const std::vector<DLTensor>& inputs) {
    DLTensor described = layout.tensor;
    described.data = storage ? storage.get() : inputs[layout.owner].data;
    const Tensor tensor(described, storage);
    return storage && tensor.is_row_major() ? tensor : tensor.clone();
  }

  static Tensors run_backward(const graphopt_library& entry, const graphopt_plan* plan,
                              graphopt_call call, const std::vector<Tensor>& given) {
    std::vector<DLTensor> tangents;
    std::vector<DLTensor> gradients;
    const auto memory = allocate({plan->tangents, size_t(entry.tangent_count)}, tangents);
    for (size_t i = 0; i < tangents.size(); ++i) {
      const Tensor tangent(tangents[i]);
      tangent.assign(given.empty() ? Tensor::ones(tangent.dtype(), tangent.sizes()) : given[i]);
    }
    const auto storages = allocate({plan->gradients, size_t(entry.gradient_count)}, gradients);
    call.tangents = tangents.data();
    call.gradients = gradients.data();
    check(entry.backward, plan, &call);
    Tensors named;
    for (size_t i = 0; i < gradients.size(); ++i) {
      named.emplace(entry.inputs[entry.gradients[i].of].name,
                    result(plan->gradients[i], storages[i], {}));
    }
    return named;
  }

  Differentiated run(const graphopt_library& entry, const Tensors& arguments,
                     const std::vector<Tensor>* tangents) {
    if (tangents != nullptr && entry.has_backward == 0) throw Error("the library has no backward");
    if (tangents != nullptr && !tangents->empty() && std::ssize(*tangents) != entry.tangent_count)
      throw Error("the library takes " + std::to_string(entry.tangent_count) + " tangents");
    std::shared_lock reading(values_mutex_, std::defer_lock);
    std::unique_lock writing(values_mutex_, std::defer_lock);
    std::any_of(entry.inputs, entry.inputs + entry.input_count, is_written_state) ? writing.lock()
                                                                                  : reading.lock();
    graphopt_packs* packs = nullptr;
    const std::vector<DLTensor> inputs = bind(entry, arguments, &packs);
    const graphopt_plan* found = nullptr;
    check(entry.prepare, inputs.data(), &found);
    Plan plan(found, entry.release);

    graphopt_call call{};
    Arena arena = take_arena(plan->arena_bytes, call.seed);
    std::vector<DLTensor> outputs;
    const auto storages = allocate({plan->outputs, size_t(entry.output_count)}, outputs);
    call.inputs = inputs.data();
    call.outputs = outputs.data();
    call.arena = arena.memory.get();
    if (has_instances()) {
      check(entry.forward_packed, plan.get(), &call, packs);
    } else {
      const std::shared_ptr<void> frozen = Tensor::allocate(plan->frozen_bytes);
      call.frozen = frozen.get();
      check(entry.freeze, plan.get(), &call);
      check(entry.forward, plan.get(), &call);
    }
    if (entry.has_late_sizes != 0) {
      check(entry.resume, call.arena, &found);
      plan.reset(found);
    }

    Differentiated results;
    for (size_t i = 0; i < outputs.size(); ++i) {
      results.outputs.push_back(result(plan->outputs[i], storages[i], inputs));
      outputs[i] = plan->outputs[i].tensor;
      outputs[i].data = storages[i].get();
    }
    if (tangents != nullptr) results.gradients = run_backward(entry, plan.get(), call, *tangents);
    const std::scoped_lock lock(spares_mutex_);
    spares_.push_back(std::move(arena));
    return results;
  }

  Library library_;
  graphopt_instance* instance_ = nullptr;
  Tensors own_state_;  // in the place of that, for a library without instances
  mutable std::shared_mutex values_mutex_;
  std::mutex spares_mutex_;
  std::vector<Arena> spares_;
  std::mt19937_64 seeds_{std::random_device()()};
};

}  // namespace graphopt::run
