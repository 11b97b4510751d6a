// Library routines: the steps of a compiled program that are not generated kernels.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace graphopt::runtime {

// A tensor's type at the sizes of one plan. Strides count elements.
struct Operand {
  bool present = false;
  DLDataType dtype{};
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  bool is_fixed = false;  // it holds the same values on every run of the routine
};

struct RoutineSpec {
  std::vector<Operand> operands;  // those read, then those written; the two never overlap
  std::vector<int64_t> integers;
  std::vector<double> reals;
  const char* text = "";
  int threads = 1;              // OpenMP's thread count whenever the routine is made or run
  bool wants_epilogue = false;  // asks for a division of the work that suits `run_then`
};

// What to do with rows of a result that have just been finished, while they are in cache. A
// product's rows are numbered across its batch, and a convolution's rows are its pixels.
struct Epilogue {
  // Must not throw. `worker` is below the spec's `threads`, and no two calls at a time share it.
  void (*run)(const void* context, int64_t row_begin, int64_t row_end, int worker) = nullptr;
  const void* context = nullptr;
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
  // Runs, and returns whether it also gave each row to the epilogue exactly once; otherwise it gave
  // none. The routine never touches a row of the result again, so the epilogue may overwrite it.
  [[nodiscard]] virtual bool run_then(void* const* data, std::byte* scratch,
                                      Epilogue /*epilogue*/) const {
    run(data, scratch);
    return false;
  }
};

// A class, so that generated source can declare the functions below without including <memory>.
class RoutinePointer : public std::unique_ptr<Routine> {
 public:
  using unique_ptr::unique_ptr;
};

// Products, convolutions and attention take f32, f64, bf16 and f16, and any size including 0.
// The two half types accumulate in f32.

// operands: a [m, k], b [k, n], addend [m, n] (optional), out [m, n]; or all with a leading batch.
// out = a b + addend. Those read may have any strides, 0 too; out is dense in either order.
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
// integers: is_causal. reals: scale.
// operands: query, key, value, mask (optional), out, logsumexp
RoutinePointer make_attention(const RoutineSpec& spec);
// operands: grad_out, query, key, value, mask (optional), out, logsumexp, grad_query, grad_key,
// grad_value
RoutinePointer make_attention_gradient(const RoutineSpec& spec);

// operands: source, destination, of one size and any dtype and strides
RoutinePointer make_copy(const RoutineSpec& spec);

// Reduces a kernel's partial results. integers: a Combiner.
// operands: partials [parts, n], out [n], both contiguous
enum class Combiner : uint8_t { Sum, Product, Max, Min };
RoutinePointer make_combine(const RoutineSpec& spec);

// Calls an op through libtorch. text: a call as in bridge/bridge.h.
// operands: its tensors, then its results
RoutinePointer make_torch_call(const RoutineSpec& spec);

}  // namespace graphopt::runtime
