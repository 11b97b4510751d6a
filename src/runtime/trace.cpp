#include "runtime/trace.h"

#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "runtime/simulation.h"

namespace graphopt::runtime {
namespace {

thread_local const graphopt_observer* thread_observer = nullptr;

std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return quoted + '"';
}

// Without printf's %f, whose decimal point depends on the locale.
std::string microseconds(std::chrono::nanoseconds time) {
  return std::to_string(time.count()) + "e-3";
}

}  // namespace

const graphopt_observer* exchange_observer(const graphopt_observer* observer) {
  return std::exchange(thread_observer, observer);
}

Trace::Trace(const Program& program)
    : library_(program.identity), observer_(thread_observer), path_(std::getenv("GRAPHOPT_TRACE")) {
  if (path_ != nullptr) start_ = Clock::now();
}

void Trace::end_observed_step() {
  is_in_observed_step_ = false;
  observer_->end(observer_->context);
}

void Trace::add_event(const StepEntry& step, const Sizes& sizes) {
  const Clock::duration elapsed = Clock::now() - start_;
  events_ +=
      R"({"ph":"X","name":)" + json_string(step.name) + R"(,"cat":)" +
      json_string(std::string_view(step.name).starts_with("kernel_") ? std::to_string(library_)
                                                                     : "routine") +
      R"(,"pid":)" + std::to_string(getpid()) + R"(,"tid":)" + std::to_string(syscall(SYS_gettid)) +
      R"(,"ts":)" + microseconds(start_.time_since_epoch()) + R"(,"dur":)" + microseconds(elapsed) +
      R"(,"args":{"origin":)" + json_string(step.origin) + R"(,"flops":)" +
      std::to_string(sizes.integers[step.cost]) + R"(,"bytes":)" +
      std::to_string(sizes.integers[step.cost + 1]);
  if (Simulation* simulation = Simulation::current()) {
    const auto [forks, workers, overlapped] = simulation->take_totals();
    events_ += R"(,"forks":)" + std::to_string(forks) + R"(,"workers":)" + std::to_string(workers) +
               R"(,"span":)" + microseconds(elapsed - overlapped);
  }
  events_ += "}},\n";
  start_ = Clock::now();
}

Trace::~Trace() {
  if (is_in_observed_step_) end_observed_step();  // It has thrown.
  // The format lets the array stay open, so that any library in any process can append to it.
  std::FILE* file = events_.empty() ? nullptr : std::fopen(path_, "ae");
  if (file == nullptr) return;
  flock(fileno(file), LOCK_EX);
  if (lseek(fileno(file), 0, SEEK_END) == 0) std::fputs("[\n", file);
  std::fputs(events_.c_str(), file);
  std::fclose(file);
}

}  // namespace graphopt::runtime
