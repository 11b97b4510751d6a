// A projection, its cross entropy and their gradients, a block of rows at a time.
#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "runtime/failure.h"
#include "runtime/kernels/kernels.h"
#include "runtime/routine.h"
#include "runtime/support/precision.h"
#include "runtime/support/work.h"

namespace graphopt::runtime {
namespace {

enum : uint8_t {
  Input,
  Projection,
  Bias,
  Target,
  Weights,
  Losses,
  GradInput,
  GradProjection,
  GradBias
};

// Each block passes over the projection and its gradient, which so many rows repay.
constexpr int64_t most_rows = 256;

Operand transposed(Operand matrix) {
  std::ranges::reverse(matrix.sizes);
  std::ranges::reverse(matrix.strides);
  return matrix;
}

template <typename T>
class ProjectedLoss final : public Routine {
 public:
  explicit ProjectedLoss(const RoutineSpec& spec)
      : rows_(spec.operands.at(Input).sizes.at(0)),
        classes_(spec.operands.at(Projection).sizes.at(1)),
        input_stride_(spec.operands[Input].strides[0]),
        depth_(spec.operands[Input].sizes[1]),
        // An odd number of cache lines, so that a column spreads over all cache sets.
        logit_stride_((ceil_div(classes_, line) | 1) * line),
        block_rows_(even_block(rows_, most_rows)),
        threads_(useful_threads(static_cast<double>(block_rows_ * classes_ * 4 * move_cost),
                                spec.threads)),
        logits_(scratch_.reserve<T>(block_rows_ * logit_stride_)),
        column_sums_(scratch_.reserve<T>(classes_, threads_)),
        first_(make_block(
            spec, rows_ - ((std::max<int64_t>(rows_, 1) - 1) / block_rows_ * block_rows_), false)),
        later_(make_block(spec, block_rows_, true)) {}

  [[nodiscard]] size_t scratch_bytes() const override {
    size_t most = 0;
    for (const Block* block : {&first_, &later_}) {
      for (const RoutinePointer* product :
           {&block->logits, &block->grad_input, &block->grad_projection}) {
        if (*product) most = std::max(most, (*product)->scratch_bytes());
      }
    }
    return scratch_.bytes() + most;
  }

  void run(void* const* data, std::byte* scratch) const override {
    for (const int64_t target : std::span(static_cast<const int64_t*>(data[Target]), rows_)) {
      if (target >= 0 && target < classes_) continue;
      throw Failure(GRAPHOPT_BAD_INDEX, "index " + std::to_string(target) +
                                            " is out of range for size " +
                                            std::to_string(classes_) + " in a loss's target");
    }
    if (data[GradBias] != nullptr) std::fill_n(static_cast<T*>(data[GradBias]), classes_, T{0});
    run_block(first_, 0, data, scratch);
    for (int64_t row = first_.rows; row < rows_; row += block_rows_)
      run_block(later_, row, data, scratch);
  }

 private:
  static constexpr int64_t line = cache_line / sizeof(T);

  // The products of some rows. Those of gradients that are not wanted are null.
  struct Block {
    int64_t rows;
    RoutinePointer logits, grad_input, grad_projection;
  };

  [[nodiscard]] Block make_block(const RoutineSpec& spec, int64_t rows, bool accumulates) const {
    const auto matrix = [&](size_t like, std::vector<int64_t> sizes, std::vector<int64_t> strides) {
      return Operand{spec.operands[like].present, spec.operands[like].dtype, std::move(sizes),
                     std::move(strides)};
    };
    const auto product = [&](const Operand& a, const Operand& b, const Operand& addend,
                             const Operand& out) {
      return out.present ? make_matmul({.operands = {a, b, addend, out}, .threads = spec.threads})
                         : nullptr;
    };
    const Operand& sum = spec.operands[GradProjection];
    const Operand input = matrix(Input, {rows, depth_}, spec.operands[Input].strides);
    const Operand logits = matrix(Input, {rows, classes_}, {logit_stride_, 1});
    const Operand& projection = spec.operands[Projection];
    return {
        rows, product(input, projection, matrix(Bias, {rows, classes_}, {0, 1}), logits),
        product(logits, transposed(projection), {}, matrix(GradInput, {rows, depth_}, {depth_, 1})),
        product(transposed(input), logits, accumulates ? sum : Operand{}, sum)};
  }

  void run_block(const Block& block, int64_t first, void* const* data, std::byte* scratch) const {
    const auto multiply = [&](const RoutinePointer& product, std::array<void*, 4> operands) {
      if (product) product->run(operands.data(), scratch + scratch_.bytes());
    };
    const auto at = [&](size_t operand, int64_t offset) {
      return data[operand] != nullptr ? static_cast<T*>(data[operand]) + offset : nullptr;
    };
    T* const input = at(Input, first * input_stride_);
    T* const logits = logits_.in(scratch);
    T* const grad_bias = at(GradBias, 0);
    multiply(block.logits, {input, data[Projection], data[Bias], logits});
    for_each_task(threads_, threads_, [&](int64_t part, int) {
      T* const sums = column_sums_.in(scratch, part);
      if (grad_bias != nullptr) std::fill_n(sums, classes_, T{0});
      const Interval mine = share(block.rows, part, threads_);
      for (int64_t row = mine.begin; row < mine.end; ++row) {
        T* const values = logits + (row * logit_stride_);
        const int64_t target = static_cast<const int64_t*>(data[Target])[first + row];
        *at(Losses, first + row) =
            kernels_.cross_entropy(values, classes_, target, *at(Weights, first + row));
        if (grad_bias != nullptr) matrices_.accumulate(values, sums, classes_);
      }
    });
    for (int part = 0; grad_bias != nullptr && part < threads_; ++part)
      matrices_.accumulate(column_sums_.in(scratch, part), grad_bias, classes_);
    multiply(block.grad_input, {logits, data[Projection], nullptr, at(GradInput, first * depth_)});
    multiply(block.grad_projection, {input, logits, data[GradProjection], data[GradProjection]});
  }

  LossKernels<T> kernels_ = best_kernels<LossKernels<T>>();
  MatrixKernels<T> matrices_ = best_kernels<MatrixKernels<T>>();
  int64_t rows_;
  int64_t classes_;
  int64_t input_stride_;
  int64_t depth_;
  int64_t logit_stride_;
  int64_t block_rows_;
  int threads_;
  ScratchLayout scratch_;
  ScratchArray<T> logits_;
  ScratchArray<T> column_sums_;
  Block first_;  // it takes the rows that are left over
  Block later_;
};

}  // namespace

RoutinePointer make_projected_loss(const RoutineSpec& spec) {
  if (is_f64(spec.operands.at(Input).dtype)) return std::make_unique<ProjectedLoss<double>>(spec);
  return std::make_unique<ProjectedLoss<float>>(spec);
}

}  // namespace graphopt::runtime
