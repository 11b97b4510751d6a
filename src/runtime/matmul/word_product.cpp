// Products in bf16 and in bytes. Factors are converted as they are packed, and sums as their tiles
// are finished, so no conversion is a pass over memory.
#include <array>

#include "runtime/matmul/kept_panels.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

// Of each row of `a` in a block. Six rows of them stay in the first-level cache.
constexpr int64_t most_words = 512;
// Rows whose sums wait in scratch memory between blocks of the summed axis. Packing `b` again for
// the next so many costs under 1%.
constexpr int64_t most_waiting_rows = 1024;

class WordProduct final : public Routine {
 public:
  WordProduct(const Problem& problem, int threads)
      : problem_(problem),
        is_integer_(problem.out.dtype.code == kDLInt),
        a_type_(is_integer_ ? Element::U8 : Element::Bf16),
        b_type_(is_integer_ ? Element::I8 : Element::Bf16),
        sum_type_(is_integer_ ? Element::I32 : Element::F32),
        in_word_(4 / bytes_of(b_type_)),
        shifts_a_(problem.a.dtype.code == kDLInt),
        keeps_b_(problem.b.is_frozen && problem.batch == 1),
        threads_(useful_threads(problem.work() / static_cast<double>(in_word_), threads)),
        boxes_(problem, threads_,
               {1, keeps_b_ ? packer_.matrices.panel_width : packer_.matrices.lanes,
                is_integer_ ? 0 : in_word_},
               in_word_),
        sums_in_place_(boxes_.parts().depth > 1 || (problem.out.dtype.bits == 32 && !shifts_a_)) {
    const int64_t cache = core_cache_bytes() / 4;
    const ProductSizes box = boxes_.largest();
    const int64_t words = even_block(words_in(box.depth), most_words, packer_.matrices.lanes);
    block_ = {even_block(box.rows, cache / 16 / words, 4 * tile_height),
              even_block(box.columns, std::min<int64_t>(cache * 3 / 8 / words, 1024),
                         packer_.matrices.panel_width),
              words * in_word_};
    is_deep_ = box.depth > block_.depth;
    waiting_rows_ = is_deep_ ? even_block(box.rows, most_waiting_rows, block_.rows) : box.rows;
    a_memory_ = scratch_.reserve<float>(WordPacker::left_size(block_.rows, words), threads_);
    b_memory_ = scratch_.reserve<float>(words * block_.columns, threads_);
    const int64_t held_rows = is_deep_ ? waiting_rows_ : block_.rows;
    sums_ = scratch_.reserve<float>(sums_in_place_ ? 0 : held_rows * sum_stride(), threads_);
    corrections_ = scratch_.reserve<float>(block_.columns, threads_);
    if (boxes_.parts().depth > 1) {
      partials_ = scratch_.reserve<float>(problem.sizes.rows * problem.sizes.columns,
                                          problem.batch * boxes_.parts().depth);
    }
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }
  [[nodiscard]] bool takes_epilogue() const override { return !problem_.is_transposed; }

  [[nodiscard]] PackedForm packed_form() const override {
    return keeps_b_ ? KeptPanels<float>(problem_, bytes_of(b_type_)).form() : PackedForm();
  }

  void prepack(void* const* data, std::byte* /*scratch*/, std::byte* packed) const override {
    KeptPanels<float>(problem_, bytes_of(b_type_)).pack_as(b_type_, data, threads_, packed);
  }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    for_each_task(threads_, problem_.batch * boxes_.per_matrix(), [&](int64_t task, int worker) {
      Context context{data, scratch, worker, extras, boxes_[task]};
      const Interval rows = context.box.rows;
      for (int64_t first = rows.begin; first < rows.end; first += waiting_rows_) {
        context.box.rows = block_at(first, waiting_rows_, rows);
        multiply_box(context);
      }
    });
    if (boxes_.parts().depth > 1) add_partials(data, scratch, extras);
  }

 private:
  struct Context {
    void* const* data;
    std::byte* scratch;
    int worker;
    const Extras& extras;
    Box box;
  };

  [[nodiscard]] int64_t words_in(int64_t depth) const { return ceil_div(depth, in_word_); }
  [[nodiscard]] int64_t sum_stride() const { return WordPacker::padded(block_.columns); }

  [[nodiscard]] Panels<float> kept_panels(const Context& c, Interval depths,
                                          Interval columns) const {
    const int64_t width = packed_width(packer_.matrices, problem_.sizes.columns);
    return Panels<float>{reinterpret_cast<const float*>(c.extras.packed), width,
                         width * words_in(problem_.sizes.depth)}
        .from(packer_.matrices, depths.begin / in_word_, columns.begin);
  }

  [[nodiscard]] Prefetch prefetch_b(const Context& c, Interval depths, Interval columns) const {
    if (columns.empty()) return {};
    if (c.extras.packed == nullptr) {
      return problem_.b.any(c.data, c.box.batch)
          .from(depths.begin, columns.begin)
          .prefetch(depths.size(), columns.size());
    }
    const Panels<float> panels = kept_panels(c, depths, columns);
    return prefetch_of<float>({panels.data, panels.panel_stride},
                              ceil_div(columns.size(), packer_.matrices.panel_width),
                              words_in(depths.size()) * panels.row_stride);
  }

  [[nodiscard]] Prefetch during(Prefetch prefetch, int64_t rows, Interval depths,
                                Interval columns) const {
    return paced(packer_.matrices, prefetch, rows, columns.size(),
                 ceil_div(words_in(depths.size()), prefetch_interval));
  }

  // Blocks are visited down the rows, then along the summed axis, then across the columns.
  void multiply_box(const Context& c) const {
    const Box& box = c.box;
    const AnyMatrix a = problem_.a.any(c.data, box.batch);
    const auto depths_at = [&](int64_t first) {
      return block_at(first < box.depths.end ? first : box.depths.begin, block_.depth, box.depths);
    };
    std::array<Prefetch, 2> prefetches;
    for (Interval columns = block_at(box.columns.begin, block_.columns, box.columns);
         !columns.empty(); columns = block_at(columns.end, block_.columns, box.columns)) {
      for (Interval depths = depths_at(box.depths.begin);; depths = depths_at(depths.end)) {
        const bool is_last = depths.end == box.depths.end;
        const Panels<float> panels = panels_of(c, depths, columns);
        prefetches[1] = during(
            prefetch_b(c, depths_at(depths.end),
                       is_last ? block_at(columns.end, block_.columns, box.columns) : columns),
            box.rows.size(), depths, columns);
        for (int64_t first = box.rows.begin; first < box.rows.end; first += block_.rows) {
          const Interval rows = block_at(first, block_.rows, box.rows);
          const bool wraps = rows.end == box.rows.end;
          const Interval next_rows =
              block_at(wraps ? box.rows.begin : rows.end, block_.rows, box.rows);
          const Interval next_depths = wraps ? depths_at(depths.end) : depths;
          prefetches[0] = during(a.from(next_rows.begin, next_depths.begin)
                                     .prefetch(next_rows.size(), next_depths.size()),
                                 rows.size(), depths, columns);
          multiply_block(c, rows, depths, columns, panels, prefetches);
        }
        if (is_last) break;
      }
    }
  }

  [[nodiscard]] Panels<float> panels_of(const Context& c, Interval depths, Interval columns) const {
    const Panels<float> panels =
        c.extras.packed != nullptr
            ? kept_panels(c, depths, columns)
            : packer_.pack_right(
                  problem_.b.any(c.data, c.box.batch).from(depths.begin, columns.begin), b_type_,
                  depths.size(), columns.size(), b_memory_.in(c.scratch, c.worker));
    if (shifts_a_) add_corrections(c, depths, columns, panels);
    return panels;
  }

  // The instruction takes an unsigned `a`, so a signed one gets 128 added. That adds 128 times the
  // sum of each column of `b`, which this computes, and finally negates.
  void add_corrections(const Context& c, Interval depths, Interval columns,
                       Panels<float> panels) const {
    constexpr auto shift = std::bit_cast<float>(0x8080'8080);
    float* corrections = corrections_.in(c.scratch, c.worker);
    packer_.multiply(b_type_, {1, columns.size(), words_in(depths.size())}, {&shift, 0, 0}, panels,
                     {depths.begin > 0 ? corrections : nullptr}, {corrections});
    if (depths.end < c.box.depths.end) return;
    for (float& word : std::span(corrections, columns.size()))
      word = std::bit_cast<float>(-std::bit_cast<uint32_t>(word));
  }

  [[nodiscard]] Matrix<float> sums_of(const Context& c, Interval rows, Interval columns) const {
    if (!sums_in_place_) {
      const Matrix<float> sums{sums_.in(c.scratch, c.worker), sum_stride()};
      return sums.from(is_deep_ ? rows.begin - c.box.rows.begin : 0, 0);
    }
    const int64_t parts = boxes_.parts().depth;
    const Matrix<float> whole =
        parts == 1
            ? problem_.out.matrix<float>(c.data, c.box.batch)
            : Matrix<float>{partials_.in(c.scratch, (c.box.batch * parts) + c.box.depth_part),
                            problem_.sizes.columns};
    return whole.from(rows.begin, columns.begin);
  }

  void multiply_block(const Context& c, Interval rows, Interval depths, Interval columns,
                      Panels<float> panels, std::span<Prefetch> prefetches) const {
    const bool is_whole_sum = boxes_.parts().depth == 1;
    const Matrix<float> sums = sums_of(c, rows, columns);
    AnyMatrix addend = problem_.addend.any(c.data, c.box.batch).from(rows.begin, columns.begin);
    Rows<const float> start = depths.begin > c.box.depths.begin ? sums.rows() : Rows<float>{};
    // An addend of the sums' type may be the result itself, and so must be read first.
    if (is_whole_sum && addend.bytes.data != nullptr && addend.element == sum_type_) {
      if (depths.begin == 0) start = addend.words().rows();
      addend = {};
    }
    const Matrix<const float> a =
        packer_.pack_left(problem_.a.any(c.data, c.box.batch).from(rows.begin, depths.begin),
                          a_type_, rows.size(), depths.size(), a_memory_.in(c.scratch, c.worker));
    packer_.multiply(b_type_, {rows.size(), columns.size(), words_in(depths.size())}, a, panels,
                     start, sums.rows(), prefetches);
    if (!is_whole_sum || depths.end < c.box.depths.end) return;
    if (shifts_a_) addend = AnyMatrix::of({corrections_.in(c.scratch, c.worker), 0}, sum_type_);
    if (!sums_in_place_ || addend.bytes.data != nullptr) {
      packer_.kernels.convert(
          AnyMatrix::of(sums, sum_type_).rows(), addend.rows(),
          problem_.out.any(c.data, c.box.batch).from(rows.begin, columns.begin).rows(), rows.size(),
          columns.size());
    }
    problem_.finish(c.extras, c.box.batch, rows, columns);
  }

  void add_partials(void* const* data, std::byte* scratch, const Extras& extras) const {
    const int64_t rows = problem_.sizes.rows;
    const int64_t columns = problem_.sizes.columns;
    const int64_t parts = boxes_.parts().depth;
    const int64_t moved = problem_.batch * rows * columns * parts;
    const int threads = useful_threads(static_cast<double>(moved * move_cost), threads_);
    for_each_task(threads, problem_.batch * rows, [&](int64_t task, int) {
      const int64_t batch = task / rows;
      const int64_t row = task % rows;
      const auto row_of = [&](int64_t part) {
        return partials_.in(scratch, (batch * parts) + part) + (row * columns);
      };
      for (int64_t part = 1; part < parts; ++part)
        packer_.matrices.accumulate(row_of(part), row_of(0), columns);
      packer_.kernels.convert(AnyMatrix::of({row_of(0)}).rows(),
                              problem_.addend.any(data, batch).from(row, 0).rows(),
                              problem_.out.any(data, batch).from(row, 0).rows(), 1, columns);
      problem_.finish(extras, batch, {row, row + 1}, {0, columns});
    });
  }

  WordPacker packer_;
  Problem problem_;
  bool is_integer_;
  Element a_type_, b_type_, sum_type_;
  int64_t in_word_;
  bool shifts_a_;
  bool keeps_b_;  // whether b is frozen, and so is packed once for all runs
  int threads_;
  Boxes boxes_;
  bool sums_in_place_;  // in the result or among the partial ones, and not in `sums_`
  ProductSizes block_;
  bool is_deep_ = false;  // whether a box has several blocks along the summed axis
  int64_t waiting_rows_ = 0;
  ScratchLayout scratch_;
  ScratchArray<float> a_memory_, b_memory_, sums_, corrections_, partials_;
};

}  // namespace

RoutinePointer try_word_product(const Routines::Matmul& matmul, int threads) {
  const Problem problem(matmul);
  const bool has_instructions =
      matmul.b.dtype.bits == 8 ||
      (multiplies_bf16(matmul) && best_kernels<WordKernels>().multiply_bf16 != nullptr);
  if (!has_instructions || problem.sizes.depth == 0 ||
      (problem.addend.present && problem.addend.column_stride != 1) ||
      !problem.a.has_contiguous_lines() || !problem.b.has_contiguous_lines())
    return nullptr;
  return std::make_unique<WordProduct>(problem, threads);
}

}  // namespace graphopt::runtime
