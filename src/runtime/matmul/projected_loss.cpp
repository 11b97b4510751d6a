// A projection, its cross entropy and their gradients, a block of rows at a time.
#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "runtime/failure.h"
#include "runtime/kernels/kernels.h"
#include "runtime/routine.h"
#include "runtime/support/precision.h"
#include "runtime/support/words.h"

namespace graphopt::runtime {
namespace {

// Each block of rows makes a pass over the projection and its gradient. This many rows keep that
// pass small beside the products, while the block's logits stay a fraction of the whole. Products
// in bf16 take half the time. A block also forks four times, so each thread needs a few rows of it.
int64_t most_rows(DLDataType dtype, int threads) {
  return std::clamp<int64_t>(int64_t{16} * threads, is_bf16(dtype) ? 512 : 256, 1024);
}

Operand transposed(Operand matrix) {
  std::ranges::reverse(matrix.sizes);
  std::ranges::reverse(matrix.strides);
  return matrix;
}

template <typename T>
class ProjectedLoss final : public Routine {
 public:
  ProjectedLoss(const Routines::ProjectedLoss& loss, int threads)
      : loss_(loss),
        rows_(loss.input.sizes.at(0)),
        classes_(loss.projection.sizes.at(1)),
        input_stride_(loss.input.strides[0]),
        depth_(loss.input.sizes[1]),
        // An odd number of cache lines, so that a column spreads over all cache sets.
        logit_stride_((ceil_div(classes_, line) | 1) * line),
        block_rows_(even_block(rows_, most_rows(loss.input.dtype, threads))),
        threads_(
            useful_threads(static_cast<double>(block_rows_ * classes_ * 4 * move_cost), threads)),
        logits_(scratch_.reserve<T>(block_rows_ * logit_stride_)),
        first_(make_block(rows_ - ((std::max<int64_t>(rows_, 1) - 1) / block_rows_ * block_rows_),
                          /*accumulates=*/false, threads)),
        later_(make_block(block_rows_, /*accumulates=*/true, threads)) {}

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

  [[nodiscard]] bool calls_out() const override { return is_bf16(loss_.input.dtype); }

  void run(void* const* data, std::byte* scratch) const override {
    for (const int64_t target : std::span(loss_.target.in<const int64_t>(data), rows_)) {
      if (target >= 0 && target < classes_) continue;
      throw Failure(GRAPHOPT_BAD_INDEX, "index " + std::to_string(target) +
                                            " is out of range for size " +
                                            std::to_string(classes_) + " in a loss's target");
    }
    if (T* grad_bias = loss_.grad_bias.in<T>(data)) std::fill_n(grad_bias, classes_, T{0});
    run_block(first_, 0, data, scratch);
    for (int64_t row = first_.rows; row < rows_; row += block_rows_)
      run_block(later_, row, data, scratch);
  }

 private:
  static constexpr int64_t line = cache_line / sizeof(T);

  // The three products for one block of rows. One that is not needed is null.
  struct Block {
    int64_t rows;
    RoutinePointer logits, grad_input, grad_projection;
  };

  [[nodiscard]] Block make_block(int64_t rows, bool accumulates, int threads) const {
    const auto matrix = [](const Operand& like, std::vector<int64_t> sizes,
                           std::vector<int64_t> strides) {
      return Operand{like.present, like.dtype, std::move(sizes), std::move(strides)};
    };
    const auto product = [&](Routines::Matmul matmul) -> RoutinePointer {
      if (!matmul.out.present) return nullptr;
      size_t slot = 0;
      for (Operand* operand : {&matmul.a, &matmul.b, &matmul.addend, &matmul.out})
        operand->slot = slot++;
      return make_matmul(matmul, threads);
    };
    const Operand input = matrix(loss_.input, {rows, depth_}, loss_.input.strides);
    const Operand logits = matrix(loss_.losses, {rows, classes_}, {logit_stride_, 1});
    return {.rows = rows,
            .logits = product({.a = input,
                               .b = loss_.projection,
                               .addend = matrix(loss_.bias, {rows, classes_}, {0, 1}),
                               .out = loss_.logits.present ? Operand{} : logits}),
            .grad_input = product({.a = logits,
                                   .b = transposed(loss_.projection),
                                   .out = matrix(loss_.grad_input, {rows, depth_}, {depth_, 1})}),
            .grad_projection = product({.a = transposed(input),
                                        .b = logits,
                                        .addend = accumulates ? loss_.grad_projection : Operand{},
                                        .out = loss_.grad_projection})};
  }

  void copy_logits(void* const* data, int64_t row, T* values) const {
    const Operand& given = loss_.logits;
    char* const first = given.in<char>(data) + (row * given.strides[0] * given.dtype.bits / 8);
    if (!is_bf16(given.dtype)) {
      std::copy_n(reinterpret_cast<const T*>(first), classes_, values);
    } else {
      words_.convert({first, 0, Element::Bf16}, {}, {reinterpret_cast<char*>(values)}, 1, classes_);
    }
  }

  void run_block(const Block& block, int64_t first, void* const* data, std::byte* scratch) const {
    const auto multiply = [&](const RoutinePointer& product, void* a, void* b, void* addend,
                              void* out) {
      const std::array by_slot{a, b, addend, out};
      if (product) product->run(by_slot.data(), scratch + scratch_.bytes());
    };
    const auto at = [&](const Operand& operand, int64_t offset) {
      T* const start = operand.in<T>(data);
      return start != nullptr ? start + offset : nullptr;
    };
    void* const input =
        loss_.input.in<char>(data) + (first * input_stride_ * loss_.input.dtype.bits / 8);
    void* const projection = loss_.projection.in(data);
    T* const logits = logits_.in(scratch);
    T* const grad_projection = loss_.grad_projection.in<T>(data);
    T* const grad_bias = loss_.grad_bias.in<T>(data);
    multiply(block.logits, input, projection, loss_.bias.in(data), logits);
    for_each_task(threads_, threads_, [&](int64_t part, int) {
      const Interval mine = share(block.rows, part, threads_);
      for (int64_t row = mine.begin; row < mine.end; ++row) {
        T* const values = logits + (row * logit_stride_);
        if (loss_.logits.present) copy_logits(data, first + row, values);
        const int64_t target = loss_.target.in<const int64_t>(data)[first + row];
        *at(loss_.losses, first + row) =
            kernels_.cross_entropy(values, classes_, target, *at(loss_.row_weights, first + row));
      }
    });
    for_each_task(threads_, grad_bias != nullptr ? threads_ : 0, [&](int64_t part, int) {
      const auto [begin, end] = share(classes_, part, threads_, line);
      for (int64_t row = 0; row < block.rows; ++row)
        matrices_.accumulate(logits + (row * logit_stride_) + begin, grad_bias + begin,
                             end - begin);
    });
    multiply(block.grad_input, logits, projection, nullptr, at(loss_.grad_input, first * depth_));
    multiply(block.grad_projection, input, logits, grad_projection, grad_projection);
  }

  LossKernels<T> kernels_ = best_kernels<LossKernels<T>>();
  MatrixKernels<T> matrices_ = best_kernels<MatrixKernels<T>>();
  WordKernels words_ = best_kernels<WordKernels>();
  Routines::ProjectedLoss loss_;
  int64_t rows_;
  int64_t classes_;
  int64_t input_stride_;
  int64_t depth_;
  int64_t logit_stride_;
  int64_t block_rows_;
  int threads_;
  ScratchLayout scratch_;
  ScratchArray<T> logits_;
  Block first_;  // It has the rows that are left over, so that all later blocks are full.
  Block later_;
};

}  // namespace

RoutinePointer make_projected_loss(const RoutineSpec& spec) {
  const auto loss = spec.read<Routines::ProjectedLoss>();
  if (is_f64(loss.input.dtype)) return std::make_unique<ProjectedLoss<double>>(loss, spec.threads);
  return std::make_unique<ProjectedLoss<float>>(loss, spec.threads);
}

}  // namespace graphopt::runtime
