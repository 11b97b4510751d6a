#include "runtime/packs.h"

#include <algorithm>

#include "runtime/work.h"

namespace graphopt::runtime {

Packs::Places Packs::find(std::span<const Pack> wanted) const {
  const std::shared_lock lock(places_mutex_);
  Places places;
  places.reserve(wanted.size());
  for (const Pack& pack : wanted) {
    const auto found = places_.find(pack.key);
    places.push_back(found != places_.end() ? found->second : nullptr);
  }
  return places;
}

Packs::Places Packs::obtain(std::span<const Pack> wanted,
                            const std::function<void(const Places&)>& fill) {
  const auto is_whole = [](const Places& places) {
    return std::ranges::count(places, nullptr) == 0;
  };
  if (Places places = find(wanted); is_whole(places)) return places;
  const std::scoped_lock only_filler(filling_);
  Places places = find(wanted);
  if (is_whole(places)) return places;

  // One block for all, so that it gets huge pages.
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    offsets.push_back(bytes);
    if (places[i] == nullptr)
      bytes += round_up(static_cast<int64_t>(wanted[i].bytes), GRAPHOPT_ARENA_ALIGNMENT);
  }
  Pages memory = allocate_pages(bytes);
  Places fresh(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (places[i] == nullptr) places[i] = fresh[i] = memory.get() + offsets[i];
  }
  fill(fresh);
  const std::scoped_lock lock(places_mutex_);
  memory_.push_back(std::move(memory));
  for (size_t i = 0; i < wanted.size(); ++i) places_.emplace(wanted[i].key, places[i]);
  return places;
}

}  // namespace graphopt::runtime
