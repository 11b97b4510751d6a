// Where a program runs. A library links only its own kind.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "graphopt/abi.h"
#include "runtime/program.h"

namespace graphopt::runtime {

// Queues a plan's steps faster, by remembering what they queued before. Threads may share it.
class Replayer {
 public:
  Replayer() = default;
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;
  virtual ~Replayer() = default;

  // Has the effect of `queue`, which runs the steps from `first_step` on tensors at `addresses`.
  virtual void run(int first_step, std::span<void* const> addresses,
                   const std::function<void()>& queue) = 0;
};

// A plan is made for one context: a number of threads on the CPU, and otherwise a GPU's ordinal.
class Device {
 public:
  explicit Device(DLDeviceType kind) : type(kind) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  const DLDeviceType type;

  [[nodiscard]] bool is_host() const { return type == kDLCPU; }
  [[nodiscard]] DLDevice place_of(int context) const { return {type, is_host() ? 0 : context}; }

  [[nodiscard]] virtual int context_for(const Program& program, const DLTensor* inputs) const = 0;
  // Routines are made and run inside `action`. While they are made, `call` is null.
  virtual void enter(int context, const graphopt_call* call,
                     const std::function<void()>& action) const = 0;
  // Runs `action`, which calls no foreign code, with the threads standing by between its steps.
  virtual void keep_threads(const std::function<void()>& action) const { action(); }
  // Where kernels find it, for as long as the library is loaded. It is asked inside `enter`.
  [[nodiscard]] virtual const void* address_of(const ConstantEntry& constant) const {
    return constant.data;
  }
  [[nodiscard]] virtual std::unique_ptr<Replayer> make_replayer() const { return nullptr; }
  // Waits for the call's work, and throws if any of it failed.
  virtual void synchronize(int /*context*/, const graphopt_call& /*call*/) const {}
};

const Device& cpu_device();
const Device& cuda_device();

}  // namespace graphopt::runtime
