// What the algorithms for products share: where the matrices lie, and how threads divide them.
#pragma once

#include <optional>
#include <utility>

#include "runtime/epilogue.h"
#include "runtime/kernels/narrow.h"
#include "runtime/routine.h"
#include "runtime/support/matrix.h"
#include "runtime/support/words.h"

namespace graphopt::runtime {

// Where to find a batch of matrices among a routine's operands.
struct Layout {
  bool present = false;
  DLDataType dtype{};
  size_t slot = 0;
  bool is_frozen = false;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  explicit Layout(const Operand& tensor);

  [[nodiscard]] bool has_contiguous_lines() const { return row_stride == 1 || column_stride == 1; }

  template <typename T>
  Matrix<T> matrix(void* const* data, int64_t batch) const {
    return {static_cast<T*>(data[slot]) + (batch * batch_stride), row_stride, column_stride};
  }

  // Without data if the operand is absent.
  [[nodiscard]] AnyMatrix any(void* const* data, int64_t batch) const {
    if (!present) return {};
    const int64_t size = dtype.bits / 8;
    return {{static_cast<char*>(data[slot]) + (batch * batch_stride * size), row_stride * size,
             column_stride * size},
            element_of(dtype)};
  }
};

// A product whose result is row-major.
struct Problem {
  Layout a;
  Layout b;
  Layout addend;
  Layout out;
  int64_t batch = 1;
  ProductSizes sizes;
  bool is_transposed = false;  // with respect to the routine's description

  explicit Problem(const Routines::Matmul& matmul, bool may_transpose = true);

  // In the unit of `useful_threads`.
  [[nodiscard]] double work() const;

  void finish(const Extras& extras, int64_t in_batch, Interval rows, Interval columns) const {
    if (extras.epilogue == nullptr) return;
    const int64_t first = in_batch * sizes.rows;
    (*extras.epilogue)({first + rows.begin, first + rows.end}, columns);
  }
};

// A part of a product's iteration space, which one thread computes.
struct Box {
  int64_t batch;
  int64_t depth_part;
  Interval rows, columns, depths;
};

// Cuts a product into boxes, so that the largest costs least.
class Boxes {
 public:
  // Boxes are cut at multiples of `units`. With a depth of 0 there, the summed axis stays whole.
  // `speed` is the rate of multiply-adds, relative to that in f32.
  Boxes(const Problem& problem, int threads, ProductSizes units, int64_t speed = 1);

  [[nodiscard]] const ProductSizes& parts() const { return parts_; }
  [[nodiscard]] int64_t per_matrix() const { return parts_.rows * parts_.columns * parts_.depth; }
  [[nodiscard]] ProductSizes largest() const { return largest_for(parts_); }
  Box operator[](int64_t task) const;

 private:
  [[nodiscard]] ProductSizes largest_for(ProductSizes parts) const;

  ProductSizes sizes_;
  ProductSizes units_;
  ProductSizes parts_{1, 1, 1};
};

// In f32 or f64.
template <typename T>
RoutinePointer make_float_product(const Routines::Matmul& matmul, int threads);

// These two return null for a product that they do not suit.
RoutinePointer try_word_product(const Routines::Matmul& matmul, int threads);
RoutinePointer try_strip_product(const Routines::Matmul& matmul, int threads, int64_t most_rows);

}  // namespace graphopt::runtime
