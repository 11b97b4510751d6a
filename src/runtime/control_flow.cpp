// Routines that run other programs of the same library.
#include <cstring>
#include <span>

#include "runtime/plan_cache.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

size_t bytes_of(const Operand& operand) {
  size_t bytes = operand.dtype.bits / 8;
  for (const int64_t size : operand.sizes) bytes *= size;
  return bytes;
}

std::vector<void*> addresses_of(const std::vector<Operand>& operands, void* const* data) {
  std::vector<void*> addresses;
  addresses.reserve(operands.size());
  for (const Operand& operand : operands) addresses.push_back(operand.in(data));
  return addresses;
}

class Subprogram {
 public:
  Subprogram(const RoutineSpec& spec, int number)
      : program_(*spec.subprograms[number]), threads_(spec.threads), plans_(program_) {}

  void run(std::span<const Operand> types, void* const* inputs, void* const* outputs) const {
    std::vector<DLTensor> given;
    for (const Operand& type : types) {
      given.push_back({inputs[given.size()],
                       {kDLCPU, 0},
                       static_cast<int32_t>(type.sizes.size()),
                       type.dtype,
                       const_cast<int64_t*>(type.sizes.data()),
                       nullptr,
                       0});
    }
    const PlanReference plan = plans_.for_inputs(given.data(), threads_);
    std::vector<DLTensor> results;
    for (int i = 0; i < program_.outputs.count; ++i)
      results.emplace_back(plan->outputs[i].tensor).data = outputs[i];
    const AlignedBytes arena = allocate_aligned(static_cast<int64_t>(plan->arena_bytes));
    plan->forward({.inputs = given.data(), .outputs = results.data(), .arena = arena.get()});
  }

 private:
  const Program& program_;
  int threads_;
  mutable PlanCache plans_;
};

class Cond final : public Routine {
 public:
  explicit Cond(const RoutineSpec& spec)
      : cond_(spec.read<Routines::Cond>()),
        if_true_(spec, cond_.if_true),
        if_false_(spec, cond_.if_false) {}

  [[nodiscard]] bool calls_out() const override { return true; }

  void run(void* const* data, std::byte* /*scratch*/) const override {
    const Subprogram& branch = *cond_.predicate.in<const uint8_t>(data) != 0 ? if_true_ : if_false_;
    branch.run(cond_.operands, addresses_of(cond_.operands, data).data(),
               addresses_of(cond_.results, data).data());
  }

 private:
  Routines::Cond cond_;
  Subprogram if_true_;
  Subprogram if_false_;
};

class WhileLoop final : public Routine {
 public:
  explicit WhileLoop(const RoutineSpec& spec)
      : loop_(spec.read<Routines::WhileLoop>()),
        condition_(spec, loop_.condition),
        body_(spec, loop_.body) {
    for (const Operand& carried : loop_.results)
      spares_.push_back(scratch_.reserve<std::byte>(static_cast<int64_t>(bytes_of(carried))));
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  // The body cannot overwrite its own inputs, so it writes to the results and to spare buffers in
  // alternate iterations.
  [[nodiscard]] bool calls_out() const override { return true; }

  void run(void* const* data, std::byte* scratch) const override {
    const std::vector<void*> results = addresses_of(loop_.results, data);
    std::vector<void*> current = addresses_of(loop_.operands, data);
    std::vector<void*> next = results;
    while (holds(current)) {
      body_.run(loop_.operands, current.data(), next.data());
      for (size_t i = 0; i < next.size(); ++i) {
        current[i] = next[i];
        next[i] = next[i] == results[i] ? spares_[i].in(scratch) : results[i];
      }
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const size_t bytes = bytes_of(loop_.operands[i]);
      if (current[i] != results[i] && bytes > 0) std::memcpy(results[i], current[i], bytes);
    }
  }

 private:
  [[nodiscard]] bool holds(const std::vector<void*>& inputs) const {
    uint8_t truth = 0;
    void* const output = &truth;
    condition_.run(loop_.operands, inputs.data(), &output);
    return truth != 0;
  }

  Routines::WhileLoop loop_;
  Subprogram condition_;
  Subprogram body_;
  ScratchLayout scratch_;
  std::vector<ScratchArray<std::byte>> spares_;
};

}  // namespace

RoutinePointer make_cond(const RoutineSpec& spec) { return std::make_unique<Cond>(spec); }
RoutinePointer make_while_loop(const RoutineSpec& spec) {
  return std::make_unique<WhileLoop>(spec);
}

}  // namespace graphopt::runtime
