// With $GRAPHOPT_TRACE set, every step is appended to that file as an event of a Chrome trace.
#pragma once

#include <chrono>
#include <string>

#include "runtime/sizes.h"

namespace graphopt::runtime {

// The events of one call, which are written together when it ends.
class Trace {
 public:
  explicit Trace(const Program& program);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  // The step that has just ended, which began when the one before it did.
  void record(const StepEntry& step, const Sizes& sizes) {
    if (path_ != nullptr) add_event(step, sizes);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void add_event(const StepEntry& step, const Sizes& sizes);

  u64 library_;
  const char* path_;
  Clock::time_point start_;
  std::string events_;
};

}  // namespace graphopt::runtime
