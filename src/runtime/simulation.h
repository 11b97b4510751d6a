// Models a machine with more cores than this one. No worker of a routine waits for another, so they
// can run one after the other on one thread, each with a stopwatch.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace graphopt::runtime {

// The number in $GRAPHOPT_SIMULATED_THREADS, or 0.
int simulated_threads();

class Simulation {
 public:
  using Duration = std::chrono::nanoseconds;

  // It stands in for this thread's team for as long as it lives.
  Simulation();
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation();

  // Null outside a simulation.
  static Simulation* current();

  // Calls body(task, worker), each time as the worker that would be free first.
  void run(int64_t workers, int64_t tasks, const std::function<void(int64_t, int)>& body);

  struct Totals {
    int64_t forks = 0;
    int64_t most_workers = 1;
    Duration overlapped{};  // the part of the time that real workers would have spent side by side
  };
  // Since the last call.
  Totals take_totals();

 private:
  Simulation* outer_;
  Totals totals_;
};

}  // namespace graphopt::runtime
