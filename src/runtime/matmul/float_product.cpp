// Products in f32 and f64. Each thread takes a box of the iteration space and packs what it needs
// itself, so no thread waits for another.
#include "runtime/matmul/blocked_product.h"
#include "runtime/matmul/kept_panels.h"

namespace graphopt::runtime {
namespace {

template <typename T>
class FloatProduct final : public Routine {
 public:
  FloatProduct(const Routines::Matmul& matmul, int threads)
      : problem_(matmul),
        keeps_b_(problem_.b.is_frozen && problem_.batch == 1 && problem_.sizes.rows > 1),
        threads_(useful_threads(problem_.work(), threads)),
        boxes_(problem_, threads_, {1, kernels_.lanes, 1}),
        parts_(boxes_.parts()),
        blocked_({.sizes = boxes_.largest(),
                  .a = {nullptr, problem_.a.row_stride, problem_.a.column_stride},
                  .b = {nullptr, problem_.b.row_stride, problem_.b.column_stride}},
                 problem_.sizes.columns % kernels_.lanes == 0, problem_.batch > threads_, threads_,
                 scratch_),
        partials_(scratch_.reserve<T>(problem_.sizes.rows * problem_.sizes.columns,
                                      problem_.batch * (parts_.depth - 1))) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  [[nodiscard]] PackedForm packed_form() const override {
    return keeps_b_ ? KeptPanels<T>(problem_, sizeof(T)).form() : PackedForm();
  }

  void prepack(void* const* data, std::byte* /*scratch*/, std::byte* packed) const override {
    KeptPanels<T>(problem_, sizeof(T)).pack(data, threads_, packed);
  }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  [[nodiscard]] bool takes_epilogue() const override { return !problem_.is_transposed; }

  [[nodiscard]] Tile rows_on_request() const override {
    if (!std::is_same_v<T, float> || !keeps_b_ || problem_.is_transposed ||
        problem_.addend.column_stride != 1)
      return {};
    return {0, problem_.sizes.rows, 0, problem_.sizes.columns};
  }

  void run_rows(void* const* data, int64_t first, int64_t end,
                const Extras& extras) const override {
    const auto [rows, columns, depth] = problem_.sizes;
    const int64_t width = packed_width(kernels_, columns);
    const Rows<const T> addend =
        problem_.addend.present ? problem_.addend.matrix<const T>(data, 0).from(first, 0).rows()
                                : Rows<const T>{};
    multiply<T>(kernels_, {end - first, columns, depth},
                problem_.a.matrix<const T>(data, 0).from(first, 0),
                {reinterpret_cast<const T*>(extras.packed), width, width * depth}, addend,
                problem_.out.matrix<T>(data, 0).from(first, 0).rows());
    problem_.finish(extras, 0, {first, end}, {0, columns});
  }

  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    for_each_task(threads_, problem_.batch * boxes_.per_matrix(), [&](int64_t task, int worker) {
      Box box = boxes_[task];
      // Packed panels can be entered only at their start, so the columns before that go apart.
      const int64_t start = round_up(box.columns.begin, kernels_.panel_width);
      if (extras.packed != nullptr && box.columns.begin < start && start < box.columns.end) {
        Box head = box;
        head.columns.end = box.columns.begin = start;
        multiply_box(data, head, extras, scratch, worker);
      }
      multiply_box(data, box, extras, scratch, worker);
    });
    if (parts_.depth > 1) add_partials(data, scratch, extras);
  }

 private:
  // The first part of the summed axis goes to the result itself, each later one to scratch.
  Matrix<T> target(void* const* data, std::byte* scratch, int64_t batch, int64_t depth_part) const {
    if (depth_part == 0) return problem_.out.matrix<T>(data, batch);
    return {partials_.in(scratch, (batch * (parts_.depth - 1)) + depth_part - 1),
            problem_.sizes.columns};
  }

  void multiply_box(void* const* data, const Box& box, const Extras& extras, std::byte* scratch,
                    int worker) const {
    const int64_t batch = box.batch;
    const int64_t depth_part = box.depth_part;
    const Interval rows = box.rows;
    const Interval columns = box.columns;
    const Interval depths = box.depths;
    const Matrix<T> out = target(data, scratch, batch, depth_part).from(rows.begin, columns.begin);
    Matrix<const T> addend;
    if (problem_.addend.present && depth_part == 0) {
      addend = problem_.addend.matrix<const T>(data, batch).from(rows.begin, columns.begin);
      if (addend.column_stride != 1) {
        gather(kernels_, addend, out.rows(), rows.size(), columns.size(), Padding::None);
        addend = out;
      }
    }

    const auto a = problem_.a.matrix<const T>(data, batch).from(rows.begin, depths.begin);
    const auto b = problem_.b.matrix<const T>(data, batch).from(depths.begin, columns.begin);
    ProductBox<T> product{{rows.size(), columns.size(), depths.size()}, a, b, addend, out};
    if (batch + 1 < problem_.batch && boxes_.per_matrix() == 1) {
      product.next_a = a.data + problem_.a.batch_stride;
      product.next_b = b.data + problem_.b.batch_stride;
    }
    if (const auto* packed = reinterpret_cast<const T*>(extras.packed)) {
      const int64_t width = packed_width(kernels_, problem_.sizes.columns);
      product.packed_b = Panels<T>{packed, width, width * problem_.sizes.depth}.from(
          kernels_, depths.begin, columns.begin);
    }
    blocked_.run(product, scratch, worker, [&](Interval some_rows, Interval some_columns) {
      if (parts_.depth == 1)
        problem_.finish(extras, batch, some_rows + rows.begin, some_columns + columns.begin);
    });
  }

  void add_partials(void* const* data, std::byte* scratch, const Extras& extras) const {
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
      problem_.finish(extras, 0, {task, task + 1}, {0, columns});
    });
  }

  MatrixKernels<T> kernels_ = best_kernels<MatrixKernels<T>>();
  Problem problem_;
  bool keeps_b_;  // whether b is frozen, and so is packed once for all runs
  int threads_;
  Boxes boxes_;
  ProductSizes parts_;
  ScratchLayout scratch_;
  BlockedProduct<T> blocked_;
  ScratchArray<T> partials_;
};

}  // namespace

template <typename T>
RoutinePointer make_float_product(const Routines::Matmul& matmul, int threads) {
  return std::make_unique<FloatProduct<T>>(matmul, threads);
}

template RoutinePointer make_float_product<float>(const Routines::Matmul&, int);
template RoutinePointer make_float_product<double>(const Routines::Matmul&, int);

}  // namespace graphopt::runtime
