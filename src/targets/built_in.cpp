#include "graphopt/target.h"

namespace graphopt {
namespace {

std::shared_ptr<const Target> generated_by(const char* backend) {
  return std::make_shared<const Target>(Target{.name = backend,
                                               .native = {{.op = "*", .is_generated = true}},
                                               .has_fallback = true,
                                               .backend = backend});
}

}  // namespace

std::shared_ptr<const Target> cpu_target() {
  static const auto cpu = generated_by("cpu");
  return cpu;
}

std::shared_ptr<const Target> cuda_target() {
  static const auto cuda = generated_by("cuda");
  return cuda;
}

}  // namespace graphopt
