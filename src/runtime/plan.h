#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "graphopt/abi.h"
#include "runtime/arena.h"
#include "runtime/device.h"
#include "runtime/packs.h"
#include "runtime/routine.h"
#include "runtime/sizes.h"
#include "runtime/zeros.h"

namespace graphopt::runtime {

// What forward leaves at the start of the arena, or for a GPU in the record, so that its plan can
// be found again, and `freeze` at the start of its memory. The symbols follow it.
struct ArenaHeader {
  u64 identity;
  i64 context;
  i64 stage;
  i64 is_filled;
};

class PlanCache;

// A program made ready for one set of sizes and one of its device's contexts: its routines, and the
// place of everything in the arena. With late symbols it runs only the steps of its stage, and
// hands over to the next plan, which has everything in the same places.
class Plan : public graphopt_plan {
 public:
  Plan(const Program& program, Sizes sizes, int context, PlanCache& cache);

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] int context() const { return context_; }

  void freeze(const graphopt_call& call) const;
  // With `packs`, the call's frozen memory is not used.
  void forward(const graphopt_call& call, Packs* packs = nullptr) const;
  void backward(const graphopt_call& call) const;
  void synchronize(const graphopt_call& call) const { device_.synchronize(context_, call); }

  // A new plan has one reference, and deletes itself with the last.
  void retain() const { ++references_; }
  void release() const;

 private:
  struct Step {
    RoutinePointer routine;
    i64 scratch_offset = 0;
    int pack = -1;             // if the routine packs anything
    bool runs_next = false;    // as its epilogue
    bool is_deferred = false;  // to the step whose prologue it is a part of
    int prologue = -1;         // the first step of that
  };

  struct Place {
    i64 offset = 0;
    bool is_frozen = false;  // or else in the arena
    int pack = -1;           // of a frozen one that later steps read as it is, and not only packed
  };

  struct PackSource {
    int step = -1;   // that packs it; or none, if it is a frozen allocation
    i64 offset = 0;  // in the frozen memory
  };

  struct Call : graphopt_call {
    std::byte* const* packs = nullptr;  // If null, they lie in the frozen memory.
  };

  // What the steps of one call share.
  struct Run {
    const Call& call;
    const Zeros& zeros;
    Holder* holder;          // without one, nothing is held
    std::byte* own_scratch;  // or null, if the arena has it
    // For one step's tensors: their addresses, and their numbers in the holder.
    std::vector<void*> data;
    std::vector<int> held;
    std::vector<void*> epilogue_data;
    uint64_t zero_slots = 0;  // as in Extras
  };

  void check_tensor_bytes() const;
  void lay_out_memory();
  [[nodiscard]] bool gains_from_a_team() const;
  [[nodiscard]] std::vector<ArenaBlock> gradient_blocks() const;
  [[nodiscard]] ArenaHeader* header_of(const graphopt_call& call) const;
  [[nodiscard]] void* frozen_header_of(const graphopt_call& call) const;
  void start_header(void* memory) const;
  [[nodiscard]] bool is_filled(const void* memory) const;
  [[nodiscard]] RoutinePointer make_routine(const StepEntry& entry) const;
  DLTensor without_data(const TensorEntry& tensor);
  std::vector<graphopt_layout> layouts(Table<PortEntry> ports, Storage own);
  std::vector<int> check(Table<PortEntry> ports, const DLTensor* tensors, const char* role,
                         Storage own, unsigned flags) const;
  [[nodiscard]] std::vector<int> check_inputs(const graphopt_call& call, unsigned flags) const {
    return check(program_.inputs, call.inputs, "input ", Storage::Input, flags);
  }

  // plan_freezing.cpp
  // `start` is where the frozen allocations end.
  void list_packs(i64 start);
  [[nodiscard]] u64 key_of(const PackedForm& form, std::span<const TensorEntry> tensors) const;
  void prepack(int step, const Call& call, std::byte* packed) const;
  void fill_packs(Call call, const Packs& packs, const Packs::Places& missing) const;
  [[nodiscard]] const std::byte* packed_for(int step, const Call& call) const;

  // plan_merging.cpp
  void merge_steps();
  [[nodiscard]] bool can_be_prologue(int step, int user) const;
  void hold_for_prologues(std::vector<ArenaBlock>& allocations) const;
  [[nodiscard]] Prologue prologue_of(int user, Run& run) const;

  // plan_steps.cpp
  [[nodiscard]] void* address(const TensorEntry& tensor, const Call& call) const;
  void run(int first_step, int end_step, const Call& call) const;
  // Returns the step at which it stopped: the last, or one that reads a late symbol.
  int run_stage(int first_step, int end_step, const Call& call) const;
  // Where the steps end that can be replayed together with `first_step`.
  [[nodiscard]] int end_of_replay(int first_step, int end_step) const;
  void replay(int first_step, int end_step, Run& run) const;
  [[nodiscard]] std::span<const TensorEntry> tensors_of(int step) const;
  void find_tensors(int step, Run& run, void** data) const;
  void run_step(int index, Run& run, void* const* data) const;
  void drop_tensors(int step, const Run& run) const;
  [[nodiscard]] int held_number(const TensorEntry& tensor, const Holder* holder) const;
  [[nodiscard]] i64 byte_offset(const TensorEntry& tensor) const;

  const Program& program_;
  const Device& device_;
  PlanCache& cache_;
  Sizes sizes_;
  int context_;
  std::vector<const void*> constants_;
  std::vector<Step> steps_;
  std::unique_ptr<Replayer> replayer_;
  std::vector<Place> places_;  // of the allocations
  std::vector<Pack> packs_;
  std::vector<PackSource> pack_sources_;
  std::vector<i64> gradient_offsets_;
  int most_tensors_ = 0;
  bool keeps_a_team_ = false;
  i64 own_scratch_bytes_ = 0;  // if its stages need different amounts, which the arena cannot hold
  std::vector<graphopt_layout> output_layouts_, tangent_layouts_, gradient_layouts_;
  std::vector<DLTensor> saved_;
  mutable std::atomic<int> references_ = 1;
};

}  // namespace graphopt::runtime
