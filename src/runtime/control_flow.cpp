// Routines that run other programs of the same library.
#include <cstring>
#include <span>

#include "runtime/plan_cache.h"
#include "runtime/support/work.h"

namespace graphopt::runtime {
namespace {

size_t bytes_of(const Operand& operand) {
  size_t bytes = operand.dtype.bits / 8;
  for (const int64_t size : operand.sizes) bytes *= size;
  return bytes;
}

class Subprogram {
 public:
  Subprogram(const RoutineSpec& spec, size_t number)
      : program_(*spec.subprograms[spec.integers.at(number)]),
        threads_(spec.threads),
        plans_(program_) {}

  [[nodiscard]] size_t input_count() const { return program_.inputs.count; }

  void run(std::span<const Operand> types, void* const* inputs, void* const* outputs) const {
    std::vector<DLTensor> given;
    for (const Operand& type : types.first(input_count())) {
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
      : operands_(spec.operands), if_true_(spec, 0), if_false_(spec, 1) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    const Subprogram& branch = *static_cast<const uint8_t*>(data[0]) != 0 ? if_true_ : if_false_;
    branch.run(std::span(operands_).subspan(1), data + 1, data + 1 + branch.input_count());
  }

 private:
  std::vector<Operand> operands_;
  Subprogram if_true_;
  Subprogram if_false_;
};

class WhileLoop final : public Routine {
 public:
  explicit WhileLoop(const RoutineSpec& spec)
      : operands_(spec.operands), condition_(spec, 0), body_(spec, 1) {
    for (const Operand& carried : std::span(operands_).subspan(body_.input_count()))
      spares_.push_back(scratch_.reserve<std::byte>(static_cast<int64_t>(bytes_of(carried))));
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  // The body writes to the results and to the spares in turn.
  void run(void* const* data, std::byte* scratch) const override {
    void* const* results = data + body_.input_count();
    std::vector<void*> current(data, results);
    std::vector<void*> next(results, results + spares_.size());
    while (holds(current)) {
      body_.run(operands_, current.data(), next.data());
      for (size_t i = 0; i < next.size(); ++i) {
        current[i] = next[i];
        next[i] = next[i] == results[i] ? spares_[i].in(scratch) : results[i];
      }
    }
    for (size_t i = 0; i < spares_.size(); ++i) {
      if (current[i] != results[i] && bytes_of(operands_[i]) > 0)
        std::memcpy(results[i], current[i], bytes_of(operands_[i]));
    }
  }

 private:
  [[nodiscard]] bool holds(const std::vector<void*>& inputs) const {
    uint8_t truth = 0;
    void* const output = &truth;
    condition_.run(operands_, inputs.data(), &output);
    return truth != 0;
  }

  std::vector<Operand> operands_;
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
