// Matrix products. Each thread takes a box of the iteration space and packs what it needs itself,
// so no thread waits for another.
#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "runtime/matmul/blocked_product.h"
#include "runtime/onednn/onednn.h"
#include "runtime/routine.h"
#include "runtime/support/matrix.h"
#include "runtime/support/precision.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

// Where to find a batch of matrices among a routine's operands.
struct Layout {
  size_t slot = 0;
  bool is_frozen = false;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  explicit Layout(const Operand& tensor) : slot(tensor.slot), is_frozen(tensor.is_frozen) {
    if (!tensor.present) return;
    const size_t rank = tensor.sizes.size();
    const auto stride = [&](size_t dim) { return tensor.sizes[dim] > 1 ? tensor.strides[dim] : 1; };
    batch_stride = rank == 3 ? tensor.strides[0] : 0;
    row_stride = stride(rank - 2);
    column_stride = stride(rank - 1);
  }

  template <typename T>
  Matrix<T> matrix(void* const* data, int64_t batch) const {
    return {static_cast<T*>(data[slot]) + (batch * batch_stride), row_stride, column_stride};
  }
};

// A product whose result is row-major.
struct Problem {
  Layout a;
  Layout b;
  Layout addend;
  Layout out;
  bool has_addend;
  int64_t batch = 1;
  ProductSizes sizes;

  explicit Problem(const Routines::Matmul& matmul)
      : a(matmul.a),
        b(matmul.b),
        addend(matmul.addend),
        out(matmul.out),
        has_addend(matmul.addend.present) {
    const std::vector<int64_t>& shape = matmul.out.sizes;
    if (shape.size() == 3) batch = shape[0];
    sizes = {shape[shape.size() - 2], shape.back(), matmul.a.sizes.back()};
    // Vectors run along rows, so a single column is better computed as a single row.
    if (out.row_stride == 1 && (out.column_stride != 1 || sizes.columns == 1)) transpose();
    if (is_empty(matmul.out)) {
      batch = 0;
    } else if (out.column_stride != 1) {
      throw std::invalid_argument("a matrix product's result must be dense");
    }
  }

  // In the unit of `useful_threads`.
  [[nodiscard]] double work() const {
    const auto [rows, columns, depth] = sizes;
    const int64_t moved = (rows * depth) + (depth * columns) + (rows * columns);
    return static_cast<double>(batch) *
           static_cast<double>((rows * columns * depth) + (moved * move_cost));
  }

  void transpose() {
    std::swap(a, b);
    std::swap(sizes.rows, sizes.columns);
    for (Layout* layout : {&a, &b, &addend, &out}) {
      std::swap(layout->row_stride, layout->column_stride);
    }
  }
};

// The largest box, when each axis is cut into that many `parts`.
ProductSizes box_sizes(ProductSizes sizes, ProductSizes parts, int64_t lanes) {
  return {ceil_div(sizes.rows, parts.rows), round_up(ceil_div(sizes.columns, parts.columns), lanes),
          ceil_div(sizes.depth, parts.depth)};
}

// Cuts a product into at most `count` boxes, so that the largest box costs least. Costs are in
// multiply-adds. Cutting the summed axis adds a second pass, and a wait for all threads before it.
ProductSizes choose_parts(const Problem& problem, int64_t count, int64_t lanes) {
  constexpr int64_t barrier_cost = 100'000;  // a microsecond or two
  const int64_t a_cost = problem.a.column_stride == 1 ? move_cost * 3 / 4 : move_cost;
  ProductSizes best{1, 1, 1};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t depth = 1; depth <= count; ++depth) {
    for (int64_t columns = 1; columns * depth <= count; ++columns) {
      const ProductSizes parts{count / (columns * depth), columns, depth};
      const ProductSizes box = box_sizes(problem.sizes, parts, lanes);
      const int64_t area = box.rows * box.columns;
      const int64_t cost = (box.depth * (area + (box.rows * a_cost) + (box.columns * move_cost))) +
                           (depth > 1 ? (area * 3 * move_cost) + barrier_cost : 0);
      if (cost < least) {
        least = cost;
        best = parts;
      }
    }
  }
  return best;
}

template <typename T>
class Matmul final : public Routine {
 public:
  Matmul(const Routines::Matmul& matmul, int threads)
      : problem_(matmul),
        keeps_b_(problem_.b.is_frozen && problem_.batch == 1 && problem_.sizes.rows > 1),
        column_unit_(keeps_b_ ? kernels_.panel_width : kernels_.lanes),
        threads_(useful_threads(problem_.work(), threads)),
        parts_(choose_parts(problem_, parts_to_balance(problem_.batch, threads_), column_unit_)),
        blocked_({.sizes = box_sizes(problem_.sizes, parts_, column_unit_),
                  .a = {nullptr, problem_.a.row_stride, problem_.a.column_stride},
                  .b = {nullptr, problem_.b.row_stride, problem_.b.column_stride}},
                 problem_.sizes.columns % kernels_.lanes == 0, problem_.batch > threads_, threads_,
                 scratch_),
        partials_(scratch_.reserve<T>(problem_.sizes.rows * problem_.sizes.columns,
                                      problem_.batch * (parts_.depth - 1))) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  [[nodiscard]] PackedForm packed_form() const override {
    if (!keeps_b_) return {};
    const auto [rows, columns, depth] = problem_.sizes;
    return {sizeof(T) * packed_size(kernels_, depth, columns),
            problem_.b.slot,
            "product",
            {sizeof(T), depth, columns, problem_.b.row_stride, problem_.b.column_stride}};
  }

  void prepack(void* const* data, std::byte* /*scratch*/, std::byte* packed) const override {
    pack(kernels_, problem_.b.matrix<const T>(data, 0), problem_.sizes.depth,
         problem_.sizes.columns, reinterpret_cast<T*>(packed));
  }

  void run(void* const* data, std::byte* scratch) const override {
    run_packed(data, scratch, nullptr);
  }

  void run_packed(void* const* data, std::byte* scratch, const std::byte* packed) const override {
    const int64_t boxes = parts_.rows * parts_.columns * parts_.depth;
    for_each_task(threads_, problem_.batch * boxes, [&](int64_t task, int worker) {
      multiply_box(data, task / boxes, task % boxes, reinterpret_cast<const T*>(packed), scratch,
                   worker);
    });
    if (parts_.depth > 1) add_partials(data, scratch);
  }

 private:
  // The first part of the summed axis goes to the result itself, each later one to scratch.
  Matrix<T> target(void* const* data, std::byte* scratch, int64_t batch, int64_t depth_part) const {
    if (depth_part == 0) return problem_.out.matrix<T>(data, batch);
    return {partials_.in(scratch, (batch * (parts_.depth - 1)) + depth_part - 1),
            problem_.sizes.columns};
  }

  void multiply_box(void* const* data, int64_t batch, int64_t box, const T* packed,
                    std::byte* scratch, int worker) const {
    const int64_t depth_part = box % parts_.depth;
    const int64_t tile = box / parts_.depth;
    const Interval rows = share(problem_.sizes.rows, tile / parts_.columns, parts_.rows);
    const Interval columns =
        share(problem_.sizes.columns, tile % parts_.columns, parts_.columns, column_unit_);
    const Interval depths = share(problem_.sizes.depth, depth_part, parts_.depth);

    const Matrix<T> out = target(data, scratch, batch, depth_part).from(rows.begin, columns.begin);
    Matrix<const T> addend;
    if (problem_.has_addend && depth_part == 0) {
      addend = problem_.addend.matrix<const T>(data, batch).from(rows.begin, columns.begin);
      if (addend.column_stride != 1) {
        gather(kernels_, addend, out.rows(), rows.size(), columns.size(), Padding::None);
        addend = out;
      }
    }

    const auto a = problem_.a.matrix<const T>(data, batch).from(rows.begin, depths.begin);
    const auto b = problem_.b.matrix<const T>(data, batch).from(depths.begin, columns.begin);
    ProductBox<T> product{{rows.size(), columns.size(), depths.size()}, a, b, addend, out};
    if (batch + 1 < problem_.batch && parts_.rows * parts_.columns * parts_.depth == 1) {
      product.next_a = a.data + problem_.a.batch_stride;
      product.next_b = b.data + problem_.b.batch_stride;
    }
    if (packed != nullptr) {
      const int64_t width = packed_width(kernels_, problem_.sizes.columns);
      product.packed_b = Panels<T>{packed, width, width * problem_.sizes.depth}.from(
          kernels_, depths.begin, columns.begin);
    }
    blocked_.run(product, scratch, worker);
  }

  void add_partials(void* const* data, std::byte* scratch) const {
    const int64_t rows = problem_.sizes.rows;
    const int64_t columns = problem_.sizes.columns;
    const int64_t moved = problem_.batch * rows * columns * parts_.depth;
    const int threads = useful_threads(static_cast<double>(moved * move_cost), threads_);
    for_each_task(threads, problem_.batch * rows, [&](int64_t task, int) {
      const auto row_of = [&](int64_t part) {
        return target(data, scratch, task / rows, part).from(task % rows, 0).data;
      };
      for (int64_t part = 1; part < parts_.depth; ++part) {
        kernels_.accumulate(row_of(part), row_of(0), columns);
      }
    });
  }

  MatrixKernels<T> kernels_ = best_kernels<MatrixKernels<T>>();
  Problem problem_;
  bool keeps_b_;  // whether b is frozen, and so is packed once for all runs
  int64_t column_unit_;
  int threads_;
  ProductSizes parts_;
  ScratchLayout scratch_;
  BlockedProduct<T> blocked_;
  ScratchArray<T> partials_;
};

template <typename T>
RoutinePointer make_in(const Routines::Matmul& matmul, int threads) {
  return std::make_unique<Matmul<T>>(matmul, threads);
}

RoutinePointer make_own(const Routines::Matmul& matmul, int threads) {
  return make_widened(matmul, threads, make_in<float>, make_in<double>);
}

}  // namespace

RoutinePointer make_matmul(const Routines::Matmul& matmul, int threads) {
  if (has_half_instructions(matmul.a.dtype) && Problem(matmul).work() >= least_onednn_work) {
    if (RoutinePointer routine = try_onednn_matmul(matmul))
      return with_full_team(std::move(routine), [=] { return make_own(matmul, threads); });
  }
  return make_own(matmul, threads);
}

RoutinePointer make_matmul(const RoutineSpec& spec) {
  return make_matmul(spec.read<Routines::Matmul>(), spec.threads);
}

}  // namespace graphopt::runtime
