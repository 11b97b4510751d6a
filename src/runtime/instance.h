// The values of a library's parameters and buffers.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "graphopt/abi.h"
#include "runtime/packs.h"

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct graphopt_instance {};

namespace graphopt::runtime {

// A parameter or a buffer. Entry points that have one of the same name share it.
struct Slot {
  const graphopt_port* port = nullptr;
  const void* stored = nullptr;
  bool is_state = false;
  bool is_frozen = false;

  [[nodiscard]] DLTensor tensor_at(void* data) const;
  [[nodiscard]] size_t bytes() const;
};

struct Slots {
  explicit Slots(std::span<const graphopt_library* const> entries);

  [[nodiscard]] size_t named(std::string_view name) const;

  std::vector<Slot> all;
  std::map<std::string_view, size_t> by_name;
  // For each entry point, its inputs that are slots, and their numbers.
  std::map<const graphopt_library*, std::vector<std::pair<int, size_t>>> of_entry;
};

class Instance : public graphopt_instance {
 public:
  // With the stored values. Only its copies have state, and can be called.
  explicit Instance(const Slots& slots);
  Instance(const Instance& other);
  Instance& operator=(const Instance&) = delete;

  Packs* bind(const graphopt_library* entry, DLTensor* inputs) const;
  [[nodiscard]] DLTensor get(std::string_view name) const;
  void set(std::string_view name, const DLTensor& value);
  void load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path, bool only_state,
            std::filesystem::perms allowed) const;
  void reset();

 private:
  // Read-only, and shared between instances.
  struct Value {
    Pages data;
    bool is_mapped = false;  // from a file
  };

  [[nodiscard]] DLTensor tensor(size_t slot) const;
  [[nodiscard]] Value value_from(size_t slot, const DLTensor& given) const;
  void write_state(size_t slot, const Value& value);
  void replace(const std::map<size_t, Value>& values);
  [[nodiscard]] std::shared_ptr<Packs> new_packs() const;

  const Slots& slots_;
  std::vector<Value> values_;  // For state, those that `reset` brings back.
  std::vector<Pages> state_;   // null for weights
  std::shared_ptr<Packs> packs_;
  bool has_state_ = false;
};

}  // namespace graphopt::runtime
