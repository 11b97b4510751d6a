// Keeps OpenMP's threads in one parallel region for a whole call. Handing them a step then costs a
// few cache lines, and not a fork and a join, which matters where steps last microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace graphopt::runtime {

class Team {
 public:
  // Runs `action` on this thread, with the others standing by.
  static void lead(const std::function<void()>& action);
  // Null outside `lead`.
  static Team* current();

  // Calls body(worker, workers) on at most `threads` threads. It must not throw.
  template <typename Body>
  void run(int64_t threads, const Body& body) {
    run(threads, &body, [](const void* erased, int worker, int workers) {
      (*static_cast<const Body*>(erased))(worker, workers);
    });
  }

 private:
  using Call = void(const void* body, int worker, int workers);

  void run(int64_t threads, const void* body, Call* call);
  void serve(int worker);

  int size_ = 1;
  // The leader writes this cache line, and the others the next.
  alignas(64) std::atomic<uint64_t> job_ = 0;  // a count of jobs, and in the low bits their workers
  const void* body_ = nullptr;
  Call* call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_ = 0;
};

}  // namespace graphopt::runtime
