// Routines: the steps of a compiled program. descriptions.h says what each one computes.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/description_encoding.h"
#include "runtime/descriptions.h"
#include "runtime/holder.h"

namespace graphopt::runtime {

class Epilogue;
class Prologue;
struct Program;
struct StepEntry;

// A tensor's type at the sizes of one plan. Strides count elements.
struct Operand {
  bool present = false;
  DLDataType dtype{};
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  bool is_frozen = false;   // It holds the same values on every run of the routine.
  size_t slot = 0;          // its position in the `data` of Routine::run
  bool is_aligned = false;  // Whether its first element is sure to lie at a multiple of 16 bytes.
  bool is_tangent = false;  // It may then be among Extras::zero_slots.

  // Its first element, or null if it is absent.
  template <class T = void>
  [[nodiscard]] T* in(void* const* data) const {
    return present ? static_cast<T*>(data[slot]) : nullptr;
  }

  // The same memory under another shape.
  [[nodiscard]] Operand viewed(std::vector<int64_t> new_sizes,
                               std::vector<int64_t> new_strides) const {
    return {present, dtype,     std::move(new_sizes), std::move(new_strides), is_frozen,
            slot,    is_aligned};
  }
};

using Routines = RoutineDescriptions<Operand, int64_t, double>;

// A step at the sizes of one plan, and where it is to run.
struct RoutineSpec {
  EncodedDescription<Operand, int64_t, double> description;
  int threads = 1;  // OpenMP's thread count whenever the routine is made or run
  const Program* const* subprograms = nullptr;
  DLDevice device = {kDLCPU, 0};
  const StepEntry* step = nullptr;

  template <class Description>
  [[nodiscard]] Description read() const {
    return DescriptionDecoder<Operand>(description).take<Description>();
  }
};

// How a routine packs a frozen operand. Routines that pack the same memory, with an equal
// `algorithm` and `layout`, write the same bytes, so the plan lets them share one copy.
struct PackedForm {
  size_t bytes = 0;    // 0 if the routine packs nothing
  size_t operand = 0;  // the slot of the operand that it packs
  std::string_view algorithm;
  std::vector<int64_t> layout;       // every number on which those bytes depend
  bool uses_other_operands = false;  // that are frozen, such as scales
};

// What a plan gives a routine that has offered to take it.
struct Extras {
  const std::byte* packed = nullptr;  // as `prepack` wrote it
  const Epilogue* epilogue = nullptr;
  const Prologue* prologue = nullptr;
  uint64_t zero_slots = 0;  // a bit for each operand that is an absent tangent, and so all zeros
};

struct Tile {
  int64_t first_row, end_row, first_column, end_column;
};

// Made once per plan, then run many times, by several threads at once. Failures are exceptions.
class Routine {
 public:
  Routine() = default;
  Routine(const Routine&) = delete;
  Routine& operator=(const Routine&) = delete;
  virtual ~Routine() = default;

  [[nodiscard]] virtual size_t scratch_bytes() const { return 0; }
  // `data` has each operand's first element, by slot. `scratch` is 64-byte aligned. Neither the
  // scratch memory nor the results are initialized.
  virtual void run(void* const* data, std::byte* scratch) const = 0;

  // Whether all that `run` does is to queue work, which depends only on the addresses.
  [[nodiscard]] virtual bool can_be_replayed() const { return true; }

  // Whether it may run foreign code, which would get no threads from OpenMP inside a Team.
  [[nodiscard]] virtual bool calls_out() const { return false; }

  // A routine may keep a frozen operand in a form of its own. `prepack` writes that, reading
  // only frozen operands.
  [[nodiscard]] virtual PackedForm packed_form() const { return {}; }
  virtual void prepack(void* const* /*data*/, std::byte* /*scratch*/, std::byte* /*packed*/) const {
  }
  [[nodiscard]] virtual bool takes_epilogue() const { return false; }
  virtual void run_with(void* const* data, std::byte* scratch, const Extras& /*extras*/) const {
    run(data, scratch);
  }

  // A kernel that can be the Epilogue of the step before it runs on a tile, on the calling thread.
  [[nodiscard]] virtual bool is_epilogue() const { return false; }
  virtual void run_tile(void* const* /*data*/, Tile /*tile*/) const {}

  // A product with packed weights can be the Prologue of the step after it. It then computes any
  // rows of this tile, which is its whole result, on the calling thread. Otherwise the tile is
  // empty.
  [[nodiscard]] virtual Tile rows_on_request() const { return {}; }
  virtual void run_rows(void* const* /*data*/, int64_t /*first*/, int64_t /*end*/,
                        const Extras& /*extras*/) const {}
  // For its first operand.
  [[nodiscard]] virtual bool takes_prologue(Tile /*result*/) const { return false; }

  // A routine whose results come with storage of their own is run in this way, if there is a
  // holder. `held` has each slot's number in that, or -1. A held result has no `data` yet.
  [[nodiscard]] virtual bool brings_storage() const { return false; }
  virtual void run_holding(void* const* /*data*/, const int* /*held*/, Holder& /*holder*/) const {}
};

// A class, so that generated source can declare the functions below without including <memory>.
class RoutinePointer : public std::unique_ptr<Routine> {
 public:
  using unique_ptr::unique_ptr;
};

// Generated tables point to these by name, so that a library links only the routines that it uses.
// Each reads the description of the same name.
RoutinePointer make_cpu_kernel(const RoutineSpec& spec);
RoutinePointer make_matmul(const RoutineSpec& spec);
RoutinePointer make_quantized_matmul(const RoutineSpec& spec);
RoutinePointer make_grouped_matmul(const RoutineSpec& spec);
RoutinePointer make_convolution(const RoutineSpec& spec);
RoutinePointer make_convolution_input_gradient(const RoutineSpec& spec);
RoutinePointer make_convolution_weight_gradient(const RoutineSpec& spec);
RoutinePointer make_attention(const RoutineSpec& spec);
RoutinePointer make_attention_gradient(const RoutineSpec& spec);
RoutinePointer make_projected_loss(const RoutineSpec& spec);
RoutinePointer make_embedding_bag(const RoutineSpec& spec);
RoutinePointer make_top_k(const RoutineSpec& spec);
RoutinePointer make_copy(const RoutineSpec& spec);
RoutinePointer make_combine(const RoutineSpec& spec);
RoutinePointer make_cond(const RoutineSpec& spec);
RoutinePointer make_while_loop(const RoutineSpec& spec);
RoutinePointer make_torch_call(const RoutineSpec& spec);
RoutinePointer make_native_call(const RoutineSpec& spec);

// For routines that are built from products.
RoutinePointer make_matmul(const Routines::Matmul& matmul, int threads);

}  // namespace graphopt::runtime
