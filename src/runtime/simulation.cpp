#include "runtime/simulation.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace graphopt::runtime {
namespace {

thread_local Simulation* running = nullptr;

}  // namespace

int simulated_threads() {
  constexpr int kMost = 1024;
  const char* setting = std::getenv("GRAPHOPT_SIMULATED_THREADS");
  if (setting == nullptr || *setting == '\0') return 0;
  const std::string text = setting;
  int count = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > kMost) {
    throw std::invalid_argument("GRAPHOPT_SIMULATED_THREADS is '" + text +
                                "', but must be a number from 1 to " + std::to_string(kMost));
  }
  return count;
}

Simulation::Simulation() : outer_(std::exchange(running, this)) {}
Simulation::~Simulation() { running = outer_; }
Simulation* Simulation::current() { return running; }

void Simulation::run(int64_t workers, int64_t tasks,
                     const std::function<void(int64_t, int)>& body) {
  std::vector<Duration> busy(workers);
  for (int64_t task = 0; task < tasks; ++task) {
    const auto worker = task < workers ? busy.begin() + task : std::ranges::min_element(busy);
    const auto start = std::chrono::steady_clock::now();
    body(task, static_cast<int>(worker - busy.begin()));
    *worker += std::chrono::steady_clock::now() - start;
  }
  ++totals_.forks;
  totals_.most_workers = std::max(totals_.most_workers, workers);
  totals_.overlapped += std::reduce(busy.begin(), busy.end()) - std::ranges::max(busy);
}

Simulation::Totals Simulation::take_totals() { return std::exchange(totals_, {}); }

}  // namespace graphopt::runtime
