// Reports the steps of a call: to the thread's observer, if it has one, and as events of a Chrome
// trace to the file $GRAPHOPT_TRACE, if that is set.
#pragma once

#include <chrono>
#include <string>

#include "graphopt/abi.h"
#include "runtime/sizes.h"

namespace graphopt::runtime {

const graphopt_observer* exchange_observer(const graphopt_observer* observer);

// The events of one call are written to the file together, when it ends.
class Trace {
 public:
  explicit Trace(const Program& program);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  [[nodiscard]] bool is_on() const { return observer_ != nullptr || path_ != nullptr; }
  [[nodiscard]] bool is_observed() const { return observer_ != nullptr; }

  void begin(const StepEntry& step) {
    if (observer_ == nullptr) return;
    observer_->begin(observer_->context, step.name, step.origin);
    is_in_observed_step_ = true;
  }
  // In the file, a step starts where the one before it ended.
  void end(const StepEntry& step, const Sizes& sizes) {
    if (is_in_observed_step_) end_observed_step();
    if (path_ != nullptr) add_event(step, sizes);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void end_observed_step();
  void add_event(const StepEntry& step, const Sizes& sizes);

  u64 library_;
  const graphopt_observer* observer_;
  bool is_in_observed_step_ = false;
  const char* path_;
  Clock::time_point start_;
  std::string events_;
};

}  // namespace graphopt::runtime
