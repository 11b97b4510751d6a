#include "graphopt/target.h"

namespace graphopt {

std::shared_ptr<const Target> cpu_target() {
  static const auto cpu = std::make_shared<const Target>(
      Target{.name = "cpu", .native = {{.op = "*", .is_generated = true}}, .has_fallback = true});
  return cpu;
}

}  // namespace graphopt
