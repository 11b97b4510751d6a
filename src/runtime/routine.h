// Routines: the steps of a compiled program.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace graphopt::runtime {

struct Program;
struct StepEntry;

// A tensor's type at the sizes of one plan. Strides count elements.
struct Operand {
  bool present = false;
  DLDataType dtype{};
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  bool is_frozen = false;  // it holds the same values on every run of the routine
};

struct RoutineSpec {
  std::vector<Operand> operands;  // those read, then those written; the two never overlap
  std::vector<int64_t> integers;
  std::vector<double> reals;
  const char* text = "";
  int threads = 1;  // OpenMP's thread count whenever the routine is made or run
  const Program* const* subprograms = nullptr;
  DLDevice device = {kDLCPU, 0};
  const StepEntry* step = nullptr;
};

// How a routine keeps a frozen operand. Given the same first element, routines with equal
// algorithms and layouts write the same bytes, so they share one copy.
struct PackedForm {
  size_t bytes = 0;  // none, if it packs nothing
  size_t operand = 0;
  std::string_view algorithm;
  std::vector<int64_t> layout;  // every number on which those bytes depend
};

// Made once per plan, then run many times, by several threads at once. Failures are exceptions.
class Routine {
 public:
  Routine() = default;
  Routine(const Routine&) = delete;
  Routine& operator=(const Routine&) = delete;
  virtual ~Routine() = default;

  [[nodiscard]] virtual size_t scratch_bytes() const { return 0; }
  // `data` has each operand's first element. `scratch` is 64-byte aligned. Neither it nor the
  // results are initialized.
  virtual void run(void* const* data, std::byte* scratch) const = 0;

  // A routine may keep a frozen operand in a form of its own. `prepack` writes that, reading
  // no other operand, and `run_packed` then does what `run` would.
  [[nodiscard]] virtual PackedForm packed_form() const { return {}; }
  virtual void prepack(void* const* /*data*/, std::byte* /*scratch*/, std::byte* /*packed*/) const {
  }
  virtual void run_packed(void* const* data, std::byte* scratch,
                          const std::byte* /*packed*/) const {
    run(data, scratch);
  }
};

// A class, so that generated source can declare the functions below without including <memory>.
class RoutinePointer : public std::unique_ptr<Routine> {
 public:
  using unique_ptr::unique_ptr;
};

// Runs the step's generated kernel.
RoutinePointer make_cpu_kernel(const RoutineSpec& spec);

// Products, convolutions and attention take f32, f64, bf16 and f16, and any size including 0.
// The two half types accumulate in f32.

// operands: a [m, k], b [k, n], addend [m, n] (optional), out [m, n]; or all with a leading batch.
// out = a b + addend. Those read may have any strides, 0 too; out is dense in either order. In f32
// and f64 its lines may also have gaps between them, and it may be the addend.
RoutinePointer make_matmul(const RoutineSpec& spec);

// For d = 1, 2 or 3 spatial dims. Activations are dense and channels-last; weights and their
// gradients have PyTorch's sizes and any strides.
// integers: groups, transposed, then d each of stride, dilation, padding before, padding after.
// A transposed convolution's output padding is subtracted from its padding after.
// operands: input, weight, bias (optional, contiguous), out
RoutinePointer make_convolution(const RoutineSpec& spec);
// operands: grad_out, weight, grad_input
RoutinePointer make_convolution_input_gradient(const RoutineSpec& spec);
// operands: grad_out, input, grad_weight
RoutinePointer make_convolution_weight_gradient(const RoutineSpec& spec);

// As aten._scaled_dot_product_flash_attention_for_cpu. Tensors are [batch, heads, length, depth]
// with a last stride of 1; the key's heads divide the query's. The additive mask is
// [batch, heads, queries, keys], and logsumexp [batch, heads, queries], both with any strides.
// With a further dim of 2, logsumexp keeps the largest logit and the rest apart, which stays exact
// under a huge, finite mask. Dropout draws from `seed`, three numbers in [0, 1) of 24 bits each.
// integers: is_causal; whether a mask's nonzero entries replace the logits; whether a query that
// sees no key gets NaN rather than zeros. reals: scale, dropout's probability.
// operands: query, key, value, mask (optional), seed (optional), out, logsumexp
RoutinePointer make_attention(const RoutineSpec& spec);
// operands: grad_out, query, key, value, mask (optional), seed (optional), out, logsumexp,
// grad_query, grad_key, grad_value
RoutinePointer make_attention_gradient(const RoutineSpec& spec);

// The cross entropy of each row of input * projection + bias, and the gradients of those losses'
// weighted sum, in f32 or f64. Vectors are contiguous, and gradients dense and optional.
// operands: input [n, d], projection [d, c], bias [c] (optional), target [n] of i64, weights [n],
// losses [n], grad_input, grad_projection, grad_bias
RoutinePointer make_projected_loss(const RoutineSpec& spec);

// operands: source, destination, of one size and any dtype and strides
RoutinePointer make_copy(const RoutineSpec& spec);

// Reduces a kernel's partial results. integers: a Combiner.
// operands: partials [parts, n], out [n], both contiguous
enum class Combiner : uint8_t { Sum, Product, Max, Min };
RoutinePointer make_combine(const RoutineSpec& spec);

// These two run subprograms, whose numbers are their integers. All tensors are contiguous.
// integers: if true, if false. operands: the condition, the branches' inputs, their outputs
RoutinePointer make_cond(const RoutineSpec& spec);
// integers: the condition, the body. operands: the inputs of both, the first of which are carried;
// and the last values of those
RoutinePointer make_while_loop(const RoutineSpec& spec);

// Calls an op through libtorch. text: a call as in bridge/bridge.h.
// operands: its tensors, then its results
RoutinePointer make_torch_call(const RoutineSpec& spec);

}  // namespace graphopt::runtime
