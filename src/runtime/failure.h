#pragma once

#include <stdexcept>
#include <string>

#include "graphopt/abi.h"
#include "runtime/kernel_call.h"

namespace graphopt::runtime {

// Any other exception is reported as GRAPHOPT_FAILED.
class Failure : public std::runtime_error {
 public:
  Failure(graphopt_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  explicit Failure(const Fault& fault)
      : Failure(fault.is_index ? GRAPHOPT_BAD_INDEX : GRAPHOPT_FAILED,
                fault.is_index
                    ? "index " + std::to_string(fault.index) + " is out of range for size " +
                          std::to_string(fault.size) + " in " + fault.message
                    : fault.message) {}
  [[nodiscard]] graphopt_status status() const { return status_; }

 private:
  graphopt_status status_;
};

// Adds a step's origin to whatever `action` throws.
template <class Action>
void at_origin(const char* origin, const Action& action) {
  try {
    action();
  } catch (const std::exception& error) {
    const auto* failure = dynamic_cast<const Failure*>(&error);
    throw Failure(failure != nullptr ? failure->status() : GRAPHOPT_FAILED,
                  std::string(error.what()) + "\n  at " + origin);
  }
}

}  // namespace graphopt::runtime
