// Shows a library's passes, kernels and routines in torch.profiler.
#pragma once

#include <ATen/record_function.h>

#include <list>

#include "graphopt/abi.h"

namespace graphopt::python {

// While a profiler runs, this is an event, inside which each step that the library runs on this
// thread is another.
class ProfiledPass {
 public:
  ProfiledPass(const graphopt_library& library, const char* name);
  ProfiledPass(const ProfiledPass&) = delete;
  ProfiledPass& operator=(const ProfiledPass&) = delete;
  ~ProfiledPass();

 private:
  void begin_step(const char* name, const char* origin);

  at::RecordFunction event_;
  std::list<at::RecordFunction> open_steps_;  // A branch or a loop has steps inside it.
  decltype(graphopt_library::observe) observe_ = nullptr;  // set if `observer_` is installed
  graphopt_observer observer_{};
  const graphopt_observer* outer_observer_ = nullptr;
};

}  // namespace graphopt::python
