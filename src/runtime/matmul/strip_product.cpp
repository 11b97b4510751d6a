// Products whose time goes into reading the weights: those of few rows, and those with quantized
// weights. The weights cross the memory bus once, at their own width, and all arithmetic is in f32.
#include <cstring>

#include "runtime/matmul/kept_panels.h"
#include "runtime/matmul/strips.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

// The packed form of integers starts with its Fit, which only the values decide.
constexpr int64_t header_bytes = round_up(sizeof(Strips::Fit), cache_line);
// Strips that are multiplied between two calls of the epilogue, or that are packed together.
constexpr int64_t kept_strips_at_once = 16;
constexpr int64_t loose_strips_at_once = 4;
// Reading a byte from memory takes about as long as this many multiply-adds.
constexpr int64_t byte_cost = 4;

class StripProductRoutine final : public Routine {
 public:
  StripProductRoutine(const Routines::QuantizedMatmul& matmul, bool rounds_to_bf16, int threads)
      : problem_({.a = matmul.a, .b = matmul.codes, .addend = matmul.addend, .out = matmul.out},
                 /*may_transpose=*/false),
        strips_(matmul, rounds_to_bf16),
        threads_(useful_threads(
            problem_.work() +
                static_cast<double>(strips_.count() * strips_.general_format().bytes * byte_cost),
            threads)),
        panel_strips_(
            strips_.holds_floats() && strips_.is_frozen()
                ? packed_width(best_kernels<MatrixKernels<float>>(), problem_.sizes.columns) /
                      strips_.width()
                : 1),
        boxes_(problem_, threads_, {1, std::max<int64_t>(panel_strips_, 1) * strips_.width(), 0}),
        // Room for the zeros that fill the last word.
        a_stride_(WordPacker::padded(problem_.sizes.depth + codes_in_word(Code::I4))),
        block_rows_(
            even_block(boxes_.largest().rows, core_cache_bytes() / 3 / 4 / a_stride_, tile_height)),
        a_memory_(scratch_.reserve<float>(block_rows_ * a_stride_, threads_)),
        b_memory_(scratch_.reserve<char>(loose_strips_at_once * strips_.general_format().bytes,
                                         threads_)),
        sums_(scratch_.reserve<float>(block_rows_ * sum_stride(), threads_)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }
  [[nodiscard]] bool takes_epilogue() const override { return true; }

  [[nodiscard]] PackedForm packed_form() const override {
    if (!strips_.is_frozen() || problem_.batch == 0) return {};
    if (strips_.holds_floats()) return panels().form();
    return {static_cast<size_t>(header_bytes + (strips_.count() * strips_.general_format().bytes)),
            problem_.b.slot, "strips", strips_.layout(), /*uses_other_operands=*/true};
  }

  void prepack(void* const* data, std::byte* /*scratch*/, std::byte* packed) const override {
    if (strips_.holds_floats()) return panels().pack_as(strips_.stored(), data, threads_, packed);
    const Strips::Fit fit = strips_.fit(data);
    std::memcpy(packed, &fit, sizeof fit);
    for_each_task(threads_, strips_.count(), [&](int64_t strip, int) {
      strips_.pack(data, fit, {strip, strip + 1},
                   reinterpret_cast<char*>(packed) + header_bytes + (strip * fit.format.bytes));
    });
  }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    Strips::Fit fit{strips_.general_format()};
    Extras past_header = extras;
    if (extras.packed != nullptr && strips_.holds_floats()) {
      fit.format.panel_strips = panel_strips_;
    } else if (extras.packed != nullptr) {
      std::memcpy(&fit, extras.packed, sizeof fit);
      past_header.packed += header_bytes;
    }
    for_each_task(threads_, problem_.batch * boxes_.per_matrix(), [&](int64_t task, int worker) {
      const Box box = boxes_[task];
      for (int64_t first = box.rows.begin; first < box.rows.end; first += block_rows_) {
        multiply(data, scratch, worker, past_header, fit, block_at(first, block_rows_, box.rows),
                 box.columns);
      }
    });
  }

 private:
  [[nodiscard]] KeptPanels<float> panels() const { return {problem_, bytes_of(strips_.stored())}; }

  [[nodiscard]] int64_t sum_stride() const {
    return WordPacker::padded(kept_strips_at_once * strips_.width());
  }

  // Returns a product that lacks only its strips.
  StripProduct with_rows(void* const* data, std::byte* scratch, int worker,
                         const StripFormat& format, Interval rows) const {
    const int64_t depth = problem_.sizes.depth;
    const Matrix<float> a{a_memory_.in(scratch, worker), a_stride_};
    words_.convert(problem_.a.any(data, 0).from(rows.begin, 0).rows(), {}, AnyMatrix::of(a).rows(),
                   rows.size(), depth);
    for (int64_t row = 0; row < rows.size(); ++row)
      std::fill_n(a.from(row, depth).data, codes_in_word(Code::I4), 0.0F);
    return {.rows = rows.size(),
            .a = a.rows(),
            .format = &format,
            .out = {sums_.in(scratch, worker), sum_stride()}};
  }

  void multiply(void* const* data, std::byte* scratch, int worker, const Extras& extras,
                const Strips::Fit& fit, Interval rows, Interval columns) const {
    StripProduct product = with_rows(data, scratch, worker, fit.format, rows);
    const int64_t width = strips_.width();
    const Interval mine{columns.begin / width, ceil_div(columns.end, width)};
    const int64_t step = extras.packed != nullptr ? kept_strips_at_once : loose_strips_at_once;
    for (int64_t first = mine.begin; first < mine.end; first += step) {
      const Interval strips = block_at(first, step, mine);
      Prefetch prefetch;
      product.strips = strips.size();
      if (const auto* packed = reinterpret_cast<const char*>(extras.packed)) {
        product.b = packed + (first * fit.format.bytes);
        product.later_strips = mine.end - strips.end;
      } else {
        strips_.pack(data, fit, strips, b_memory_.in(scratch, worker));
        prefetch = strips_.prefetch(data, block_at(strips.end, step, mine));
        prefetch.pace = ceil_div(prefetch.rows_left * ceil_div(prefetch.row_bytes, cache_line),
                                 fit.format.groups * fit.format.group_words);
        product.b = b_memory_.in(scratch, worker);
        product.prefetch = &prefetch;
      }
      kernels_.multiply(product);
      const Interval done = block_at(first * width, strips.size() * width, columns);
      words_.convert(AnyMatrix::of({product.out.data, sum_stride()}).rows(),
                     problem_.addend.any(data, 0).from(rows.begin, done.begin).rows(),
                     problem_.out.any(data, 0).from(rows.begin, done.begin).rows(), rows.size(),
                     done.size());
      problem_.finish(extras, 0, rows, done);
    }
  }

  StripKernels kernels_ = best_kernels<StripKernels>();
  WordKernels words_ = best_kernels<WordKernels>();
  Problem problem_;
  Strips strips_;
  int threads_;
  int64_t panel_strips_;
  Boxes boxes_;
  int64_t a_stride_;
  int64_t block_rows_;
  ScratchLayout scratch_;
  ScratchArray<float> a_memory_;
  ScratchArray<char> b_memory_;
  ScratchArray<float> sums_;
};

}  // namespace

RoutinePointer try_strip_product(const Routines::Matmul& matmul, int threads, int64_t most_rows) {
  const Problem problem(matmul);
  const DLDataType a = matmul.a.dtype;
  const DLDataType b = matmul.b.dtype;
  // The product in f32 reads weights that are not frozen where they lie.
  const bool gains = b.bits == 16 || (is_f32(b) && (matmul.b.is_frozen || is_bf16(a)));
  const bool rounds_a = is_bf16(b) && is_f32(a);
  if (!gains || rounds_a || matmul.out.sizes.size() != 2 || problem.sizes.rows > most_rows ||
      problem.is_transposed || problem.sizes.depth == 0 || problem.a.column_stride != 1 ||
      problem.addend.column_stride != 1 || !problem.b.has_contiguous_lines())
    return nullptr;
  return std::make_unique<StripProductRoutine>(
      Routines::QuantizedMatmul{
          .a = matmul.a, .codes = matmul.b, .addend = matmul.addend, .out = matmul.out},
      /*rounds_to_bf16=*/is_bf16(a), threads);
}

RoutinePointer make_quantized_matmul(const RoutineSpec& spec) {
  return std::make_unique<StripProductRoutine>(spec.read<Routines::QuantizedMatmul>(), false,
                                               spec.threads);
}

}  // namespace graphopt::runtime
