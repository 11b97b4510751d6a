// Divides a routine's work among threads, and its scratch memory among uses.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "runtime/simulation.h"
#include "runtime/team.h"
#include "support/size_arithmetic.h"

namespace graphopt::runtime {

// The size of the fewest equal blocks of at most about `limit` that cover `count`.
constexpr int64_t even_block(int64_t count, int64_t limit, int64_t multiple = 1) {
  if (count == 0) return multiple;
  return round_up(ceil_div(count, ceil_div(count, std::max(limit, multiple))), multiple);
}

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr int64_t size() const { return end - begin; }
  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  constexpr Interval operator+(int64_t shift) const { return {begin + shift, end + shift}; }
  bool operator==(const Interval&) const = default;
};

// One of `parts` nearly equal pieces of [0, count), cut at multiples of `multiple`.
constexpr Interval share(int64_t count, int64_t part, int64_t parts, int64_t multiple = 1) {
  if (parts == 1) return {0, count};
  const int64_t units = ceil_div(count, multiple);
  return {units * part / parts * multiple, std::min(count, units * (part + 1) / parts * multiple)};
}

// The piece of `whole` that starts at `begin` and has at most `size` elements.
constexpr Interval block_at(int64_t begin, int64_t size, Interval whole) {
  return {begin, std::min(begin + size, whole.end)};
}

// Work is counted in multiply-adds of a matrix product. Moving an element costs about this many.
constexpr int64_t move_cost = 8;

// How many threads are worth waking for this much work.
inline int useful_threads(double work, int threads) {
  // Several microseconds of multiply-adds, which is about what waking a thread costs.
  constexpr double work_per_thread = 400'000;
  return static_cast<int>(std::clamp<double>(work / work_per_thread, 1, std::max(threads, 1)));
}

// Into how many parts to cut each of `tasks` equal tasks, so that the threads finish together.
inline int64_t parts_to_balance(int64_t tasks, int threads) {
  // Whole tasks will do if they leave the threads idle for at most a ninth of the time.
  if (8 * round_up(tasks, threads) <= 9 * tasks) return 1;
  return threads / std::gcd(tasks, threads);
}

// Calls body(worker, workers) on at most `threads` threads. The whole team starts even so, since
// OpenMP runtimes dismiss the threads that a smaller team leaves out.
template <typename Body>
void on_workers(int64_t threads, const Body& body) {
  if (threads <= 1) return body(0, 1);
  if (Simulation* simulation = Simulation::current()) {
    return simulation->run(threads, threads,
                           [&](int64_t, int worker) { body(worker, static_cast<int>(threads)); });
  }
  if (Team* team = Team::current()) return team->run(threads, body);
#pragma omp parallel
  {
    const auto workers = static_cast<int>(std::min<int64_t>(threads, omp_get_num_threads()));
    if (omp_get_thread_num() < workers) body(omp_get_thread_num(), workers);
  }
}

// Calls body(task, worker) with worker < threads. A thread takes adjacent tasks, as in a generated
// kernel, so it tends to find its part of a tensor in its own cache.
template <typename Body>
void for_each_task(int threads, int64_t tasks, const Body& body) {
  on_workers(std::min<int64_t>(threads, tasks), [&](int worker, int workers) {
    const Interval mine = share(tasks, worker, workers);
    for (int64_t task = mine.begin; task < mine.end; ++task) body(task, worker);
  });
}

// The same for tasks of unequal cost, each of which goes to the next free thread.
template <typename Body>
void for_each_uneven_task(int threads, int64_t tasks, const Body& body) {
  if (Simulation* simulation = Simulation::current(); simulation != nullptr && tasks > 0)
    return simulation->run(std::min<int64_t>(threads, tasks), tasks, std::cref(body));
  std::atomic<int64_t> next = 0;
  on_workers(std::min<int64_t>(threads, tasks), [&](int worker, int) {
    for (int64_t task = next++; task < tasks; task = next++) body(task, worker);
  });
}

// An array in scratch memory, possibly with a copy for each worker.
template <typename T>
struct ScratchArray {
  size_t offset = 0;
  size_t copy_bytes = 0;

  T* in(std::byte* scratch, int64_t copy = 0) const {
    return reinterpret_cast<T*>(scratch + offset + (static_cast<size_t>(copy) * copy_bytes));
  }
};

class ScratchLayout {
 public:
  template <typename T>
  ScratchArray<T> reserve(int64_t count, int64_t copies = 1) {
    constexpr int64_t alignment = 64;
    const ScratchArray<T> array{
        bytes_, static_cast<size_t>(round_up(count * static_cast<int64_t>(sizeof(T)), alignment))};
    bytes_ += array.copy_bytes * static_cast<size_t>(copies);
    return array;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

}  // namespace graphopt::runtime
