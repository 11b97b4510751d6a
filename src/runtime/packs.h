#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graphopt/abi.h"
#include "runtime/pages.h"

// NOLINTNEXTLINE(readability-identifier-naming): the C interface names it.
struct graphopt_packs {};

namespace graphopt::runtime {

// Bytes that follow from frozen inputs alone. The key is a hash of how they follow.
struct Pack {
  uint64_t key;
  size_t bytes;
};

// Keeps each pack once, whichever plans need it. Threads may share it.
class Packs : public graphopt_packs {
 public:
  using Places = std::vector<std::byte*>;

  // `mapped` has the first bytes of the weights that are read-only mappings of a file.
  explicit Packs(std::unordered_set<const void*> mapped) : mapped_(std::move(mapped)) {}

  // Where each one is. If some are missing, `fill` gets their places, and null for the others.
  Places obtain(std::span<const Pack> wanted, const std::function<void(const Places&)>& fill);

  // Lets a weight that has been packed leave resident memory, if a file holds it.
  void set_aside(std::span<const std::byte> weight) const {
    if (mapped_.contains(weight.data())) evict(weight);
  }

 private:
  [[nodiscard]] Places find(std::span<const Pack> wanted) const;

  const std::unordered_set<const void*> mapped_;
  std::mutex filling_;
  mutable std::shared_mutex places_mutex_;
  std::unordered_map<uint64_t, std::byte*> places_;
  std::vector<Pages> memory_;
};

}  // namespace graphopt::runtime
