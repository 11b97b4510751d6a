#pragma once

#include <stdexcept>
#include <string>

#include "graphopt/abi.h"

namespace graphopt::runtime {

// Any other exception is reported as GRAPHOPT_FAILED.
class Failure : public std::runtime_error {
 public:
  Failure(graphopt_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] graphopt_status status() const { return status_; }

 private:
  graphopt_status status_;
};

}  // namespace graphopt::runtime
