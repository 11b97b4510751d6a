// Picks an algorithm for a product.
#include <cstring>
#include <utility>

#include "runtime/matmul/problem.h"
#include "runtime/onednn/onednn.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

// A product that sums nothing: its result is its addend, or zeros.
class EmptySum final : public Routine {
 public:
  EmptySum(const Routines::Matmul& matmul, int threads)
      : problem_(matmul),
        threads_(useful_threads(
            static_cast<double>(problem_.sizes.rows * problem_.sizes.columns * move_cost),
            threads)) {}

  // Whether it only has to copy rows.
  [[nodiscard]] bool is_possible() const {
    const Layout& addend = problem_.addend;
    return !addend.present ||
           (addend.column_stride == 1 && addend.dtype.bits == problem_.out.dtype.bits);
  }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  void run_with(void* const* data, std::byte* /*scratch*/, const Extras& extras) const override {
    const int64_t rows = problem_.sizes.rows;
    const int64_t columns = problem_.sizes.columns;
    const size_t bytes = columns * problem_.out.dtype.bits / 8;
    for_each_task(threads_, problem_.batch * rows, [&](int64_t task, int) {
      char* out = problem_.out.any(data, task / rows).from(task % rows, 0).bytes.data;
      const char* addend = problem_.addend.any(data, task / rows).from(task % rows, 0).bytes.data;
      if (addend == nullptr) {
        std::memset(out, 0, bytes);
      } else if (addend != out) {
        std::memcpy(out, addend, bytes);
      }
      problem_.finish(extras, 0, {task, task + 1}, {0, columns});
    });
  }

 private:
  Problem problem_;
  int threads_;
};

// Does no arithmetic when a factor is the tangent of an output that got no gradient.
class SkippingZeros final : public Routine {
 public:
  SkippingZeros(const Routines::Matmul& matmul, RoutinePointer product, RoutinePointer empty)
      : factors_((uint64_t{1} << matmul.a.slot) | (uint64_t{1} << matmul.b.slot)),
        product_(std::move(product)),
        empty_(std::move(empty)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return product_->scratch_bytes(); }
  [[nodiscard]] bool takes_epilogue() const override { return product_->takes_epilogue(); }
  [[nodiscard]] bool calls_out() const override { return product_->calls_out(); }

  void run(void* const* data, std::byte* scratch) const override { product_->run(data, scratch); }
  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    ((extras.zero_slots & factors_) != 0 ? empty_ : product_)->run_with(data, scratch, extras);
  }

 private:
  uint64_t factors_;
  RoutinePointer product_;
  RoutinePointer empty_;
};

RoutinePointer make_own(const Routines::Matmul& matmul, int threads) {
  if (RoutinePointer routine = try_word_product(matmul, threads)) return routine;
  // Frozen halves are widened in registers, so that they need no second form for many rows.
  if (matmul.b.is_frozen && matmul.b.dtype.bits == 16) {
    if (RoutinePointer routine = try_strip_product(matmul, threads, INT64_MAX)) return routine;
  }
  if (matmul.out.dtype.code == kDLInt && matmul.a.dtype.bits == 8 && matmul.a.sizes.back() == 0)
    return std::make_unique<EmptySum>(matmul, threads);
  Routines::Matmul wide = matmul;
  return convert_operands({.reads = {&wide.a, &wide.b, &wide.addend},
                           .writes = {&wide.out},
                           .type = is_f64(matmul.a.dtype) ? kF64 : kF32,
                           .rounded = multiplies_bf16(matmul) ? 2U : 0U},
                          threads, [&] {
                            return is_f64(matmul.a.dtype)
                                       ? make_float_product<double>(wide, threads)
                                       : make_float_product<float>(wide, threads);
                          });
}

}  // namespace

RoutinePointer make_matmul(const Routines::Matmul& matmul, int threads) {
  if (RoutinePointer routine = try_strip_product(matmul, threads, tile_height)) return routine;
  if (has_matrix_instructions(multiplies_bf16(matmul) ? kBf16 : matmul.a.dtype) &&
      Problem(matmul).work() >= least_onednn_work) {
    if (RoutinePointer routine = try_onednn_matmul(matmul, threads))
      return with_full_team(std::move(routine), [=] { return make_own(matmul, threads); });
  }
  return make_own(matmul, threads);
}

RoutinePointer make_matmul(const RoutineSpec& spec) {
  const auto matmul = spec.read<Routines::Matmul>();
  RoutinePointer product = make_matmul(matmul, spec.threads);
  if (!matmul.a.is_tangent && !matmul.b.is_tangent) return product;
  auto empty = std::make_unique<EmptySum>(matmul, spec.threads);
  if (!empty->is_possible()) return product;
  return std::make_unique<SkippingZeros>(matmul, std::move(product), std::move(empty));
}

}  // namespace graphopt::runtime
