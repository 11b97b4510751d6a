// The C interface of a compiled library.
#include <dlfcn.h>
#include <sys/stat.h>

#include <array>
#include <cstdio>
#include <utility>

#include "runtime/entry_points.h"
#include "runtime/failure.h"
#include "runtime/instance.h"
#include "runtime/trace.h"

// Generated source defines this.
extern "C" const graphopt::runtime::Library graphopt_tables;
// Only a library with stored weights defines this. It covers each entry point's inputs in turn.
extern "C" [[gnu::weak, gnu::visibility("hidden")]] const void* const graphopt_weights[];

namespace graphopt::runtime {
namespace {

namespace fs = std::filesystem;

// Made when the library is first asked for its entry points.
struct OpenLibrary {
  OpenLibrary();

  std::deque<OpenEntryPoint> entry_points;
  std::vector<const graphopt_library*> entries;
  fs::path file;
  std::mutex stored_mutex;
  std::optional<Slots> slots;
  std::unique_ptr<Instance> stored;  // of which all others are copies, which so share its packs
  ino_t stored_file = 0;             // the one beside the library from which that was loaded
};

OpenLibrary& library() {
  static OpenLibrary open;
  return open;
}

const Program& first_program() { return *graphopt_tables.entry_points[0].cases[0]; }

void require(bool holds, const char* message) {
  if (!holds) throw Failure(GRAPHOPT_BAD_ARGUMENT, message);
}

void check_processor() {
  if (const char* name = first_program().missing_extension()) {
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

graphopt_status prepare(int entry, const DLTensor* inputs, const graphopt_plan** plan,
                        graphopt_error* error) {
  return reporting_to(error, [&] {
    check_processor();
    OpenEntryPoint& entry_point = library().entry_points[entry];
    require(plan != nullptr && (inputs != nullptr || entry_point.abi.input_count == 0),
            "prepare was given a null pointer");
    *plan = entry_point.prepare(inputs).release();
  });
}

// No argument says which entry point is prepared, so each has a function of its own.
template <int... Entries>
constexpr auto prepare_functions(std::integer_sequence<int, Entries...> /*numbers*/) {
  return std::array<decltype(graphopt_library::prepare), sizeof...(Entries)>{
      [](const DLTensor* inputs, const graphopt_plan** plan, graphopt_error* error) {
        return prepare(Entries, inputs, plan, error);
      }...};
}

graphopt_status resume(const void* arena, const graphopt_plan** plan, graphopt_error* error) {
  return reporting_to(error, [&] {
    PlanReference found;
    for (OpenEntryPoint& entry_point : library().entry_points) {
      if (!found && arena != nullptr)
        found = entry_point.resume(*static_cast<const ArenaHeader*>(arena));
    }
    require(plan != nullptr && found, "the arena was not filled by this library's forward");
    *plan = found.release();
  });
}

void release(const graphopt_plan* plan) {
  if (plan != nullptr) static_cast<const Plan*>(plan)->release();
}

const Plan& checked(const graphopt_plan* plan, const graphopt_call* call) {
  require(plan != nullptr && call != nullptr && call->arena != nullptr,
          "the plan, the call or its arena is null");
  require(reinterpret_cast<uintptr_t>(call->arena) % GRAPHOPT_ARENA_ALIGNMENT == 0,
          "the arena is not aligned to 64 bytes");
  return *static_cast<const Plan*>(plan);
}

template <void (Plan::*Phase)(const graphopt_call&) const>
graphopt_status run(const graphopt_plan* plan, const graphopt_call* call, graphopt_error* error) {
  return reporting_to(error, [&] { (checked(plan, call).*Phase)(*call); });
}

graphopt_status forward_packed(const graphopt_plan* plan, const graphopt_call* call,
                               graphopt_packs* packs, graphopt_error* error) {
  return reporting_to(error,
                      [&] { checked(plan, call).forward(*call, static_cast<Packs*>(packs)); });
}

graphopt_status forward(const graphopt_plan* plan, const graphopt_call* call,
                        graphopt_error* error) {
  return forward_packed(plan, call, nullptr, error);
}

graphopt_status synchronize(const graphopt_plan* plan, const graphopt_call* call,
                            graphopt_error* error) {
  return reporting_to(error, [&] {
    require(plan != nullptr && call != nullptr, "the plan or the call is null");
    static_cast<const Plan*>(plan)->synchronize(*call);
  });
}

graphopt_packs* open_packs() {
  Packs* packs = nullptr;
  reporting_to(nullptr, [&] {
    std::unordered_set<const void*> mapped;
    for (const graphopt_library* entry : library().entries) {
      if (entry->weights != nullptr)
        mapped.insert(entry->weights, entry->weights + entry->input_count);
    }
    packs = new Packs(std::move(mapped));
  });
  return packs;
}

void close_packs(graphopt_packs* packs) { delete static_cast<Packs*>(packs); }

fs::path weights_file() {
  fs::path file = library().file;
  return graphopt_tables.has_weights_beside ? file.replace_extension(".safetensors") : file;
}

Instance* copy_stored_instance() {
  require(first_program().device().is_host(), "only a library for the CPU has instances");
  OpenLibrary& open = library();
  const std::scoped_lock lock(open.stored_mutex);
  if (!open.slots) open.slots.emplace(open.entries);
  // A file that has taken the place of the weights' is the one that new instances get.
  struct stat beside{};
  if (graphopt_tables.has_weights_beside) stat(weights_file().c_str(), &beside);
  if (!open.stored || beside.st_ino != open.stored_file) {
    auto stored = std::make_unique<Instance>(*open.slots);
    if (graphopt_tables.has_weights_beside) stored->load(weights_file());
    open.stored = std::move(stored);
    open.stored_file = beside.st_ino;
  }
  return new Instance(*open.stored);
}

// Runs `action`, unless one of its pointers is null.
template <class Action, class... Pointers>
graphopt_status given(graphopt_error* error, const Action& action, Pointers... pointers) {
  return reporting_to(error, [&] {
    require((... && (pointers != nullptr)), "an argument is null");
    action();
  });
}

const Instance& as_instance(const graphopt_instance* instance) {
  return *static_cast<const Instance*>(instance);
}

Instance& as_instance(graphopt_instance* instance) { return *static_cast<Instance*>(instance); }

graphopt_status open_instance(const graphopt_instance* original, graphopt_instance** instance,
                              graphopt_error* error) {
  const auto open = [&] {
    *instance = original != nullptr ? new Instance(as_instance(original)) : copy_stored_instance();
  };
  return given(error, open, instance);
}

void close_instance(graphopt_instance* instance) { delete static_cast<Instance*>(instance); }

graphopt_status bind_instance(const graphopt_instance* instance, const graphopt_library* entry,
                              DLTensor* inputs, graphopt_packs** packs, graphopt_error* error) {
  return given(error, [&] { *packs = as_instance(instance).bind(entry, inputs); }, instance, packs);
}

graphopt_status get_tensor(const graphopt_instance* instance, const char* name, DLTensor* tensor,
                           graphopt_error* error) {
  return given(error, [&] { *tensor = as_instance(instance).get(name); }, instance, name, tensor);
}

graphopt_status save_tensors(const graphopt_instance* instance, const char* path,
                             int32_t only_state, graphopt_error* error) {
  const auto save = [&] {
    // The weights become no more readable than the file that they came from.
    std::error_code missing;
    const fs::perms readers = fs::status(weights_file(), missing).permissions();
    const fs::perms own = fs::perms::owner_read | fs::perms::owner_write;
    as_instance(instance).save(path, only_state != 0, missing ? own : readers | own);
  };
  return given(error, save, instance, path);
}

graphopt_status set_tensor(graphopt_instance* instance, const char* name, const DLTensor* value,
                           graphopt_error* error) {
  return given(error, [&] { as_instance(instance).set(name, *value); }, instance, name, value);
}

graphopt_status load_tensors(graphopt_instance* instance, const char* path, graphopt_error* error) {
  return given(error, [&] { as_instance(instance).load(path); }, instance, path);
}

graphopt_status reset_state(graphopt_instance* instance, graphopt_error* error) {
  return given(error, [&] { as_instance(instance).reset(); }, instance);
}

OpenLibrary::OpenLibrary() {
  if (Dl_info info; dladdr(&graphopt_tables, &info) != 0) {
    std::error_code ignored;
    file = fs::canonical(info.dli_fname, ignored);
  }
  const void* const* weights = graphopt_weights;
  for (const EntryPoint& entry : graphopt_tables.entry_points) {
    entries.push_back(&entry_points.emplace_back(entry, weights).abi);
    if (weights != nullptr) weights += entries.back()->input_count;
  }
  constexpr auto kPrepare = prepare_functions(std::make_integer_sequence<int, kMostEntryPoints>());
  for (size_t i = 0; i < entries.size(); ++i) {
    graphopt_library& abi = entry_points[i].abi;
    abi.prepare = kPrepare.at(i);
    abi.resume = resume;
    abi.release = release;
    abi.forward = forward;
    abi.backward = run<&Plan::backward>;
    abi.freeze = run<&Plan::freeze>;
    abi.synchronize = synchronize;
    abi.observe = exchange_observer;
    abi.entry_count = static_cast<int32_t>(entries.size());
    abi.entries = entries.data();
    abi.open_packs = open_packs;
    abi.close_packs = close_packs;
    abi.forward_packed = forward_packed;
    abi.open_instance = open_instance;
    abi.close_instance = close_instance;
    abi.bind_instance = bind_instance;
    abi.get_tensor = get_tensor;
    abi.save_tensors = save_tensors;
    abi.set_tensor = set_tensor;
    abi.load_tensors = load_tensors;
    abi.reset_state = reset_state;
  }
}

}  // namespace
}  // namespace graphopt::runtime

[[gnu::visibility("default")]] const graphopt_library* graphopt_entry() {
  return graphopt::runtime::library().entries.front();
}
