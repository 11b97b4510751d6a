// The usual depthwise convolutions, a line of the result at a time. Activations are read and
// written in their own type, f32 or bf16.
#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "runtime/convolution/algorithms.h"
#include "runtime/convolution/weight_panel.h"
#include "runtime/prologue.h"
#include "runtime/support/precision.h"
#include "runtime/support/words.h"

namespace graphopt::runtime {
namespace {

using Kernel = DepthwiseLineKernels::Kernel;

class ByLines : public Routine {
 public:
  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

 protected:
  ByLines(const Geometry& geometry, Direction direction, Element type, Kernel kernel, int threads)
      : kernel_(kernel),
        size_(bytes_of(type)),
        channels_(geometry.groups),
        // Each channel has one weight for a tap, so the panel's rows are the taps.
        panel_(geometry, {1, geometry.taps()}, 1, {channels_, geometry.weight_group_step()},
               round_up(channels_, matrices_.lanes)),
        threads_(useful_threads(geometry.work(), threads)),
        batch_(geometry.batch),
        along_(geometry.axes[2]),
        to_features_(direction == Direction::ToFeatures) {
    const Axis& down = geometry.axes[1];
    source_lines_ = to_features_ ? down.image : down.features;
    rows_.resize(to_features_ ? down.features : down.image);
    for (int64_t tap = 0; tap < down.taps; ++tap) {
      const Interval inside = down.inside(tap);
      for (int64_t feature = inside.begin; feature < inside.end; ++feature) {
        const int64_t image = (feature * down.stride) + down.reach(tap);
        rows_[to_features_ ? feature : image].push_back(
            {tap * along_.taps, (to_features_ ? image : feature) * source_pixels() * channels_});
      }
    }
    new_lines_ = to_features_ ? down.stride : 1;
  }

  [[nodiscard]] int64_t source_pixels() const {
    return to_features_ ? along_.image : along_.features;
  }
  [[nodiscard]] int64_t target_pixels() const {
    return to_features_ ? along_.features : along_.image;
  }
  [[nodiscard]] int64_t lines() const { return batch_ * std::ssize(rows_); }

  [[nodiscard]] int64_t line_size() const { return source_pixels() * channels_; }
  [[nodiscard]] int64_t source_lines() const { return source_lines_; }
  // Their offsets count from the start of that line's image.
  [[nodiscard]] std::span<const Tap> rows_of(int64_t line) const {
    return rows_[line % std::ssize(rows_)];
  }
  [[nodiscard]] int64_t image_of(int64_t line) const { return line / std::ssize(rows_); }

  void run_line(void* source, void* target, float* weights, const float* bias, int64_t line) const {
    const std::span rows = rows_of(line);
    const int64_t line_bytes = line_size() * size_;
    const char* image =
        static_cast<const char*>(source) + (image_of(line) * source_lines_ * line_bytes);
    // The lines that the next one is the first to read.
    Prefetch prefetch;
    if (!rows.empty()) {
      const int64_t last = std::max(rows.front().source, rows.back().source);
      prefetch =
          prefetch_of<char>({image + (last * size_) + line_bytes}, 1, new_lines_ * line_bytes);
      prefetch.pace = ceil_div(ceil_div(prefetch.row_bytes, cache_line),
                               ceil_div(target_pixels(), 8) * ceil_div(channels_, matrices_.lanes));
    }
    run_line(image, rows, prefetch, target, weights, bias, line);
  }

  void run_line(const char* image, std::span<const Tap> rows, Prefetch prefetch, void* target,
                float* weights, const float* bias, int64_t line) const {
    kernel_({.channels = channels_,
             .source_pixels = source_pixels(),
             .target_pixels = target_pixels(),
             .padding = along_.padding,
             .rows = rows.data(),
             .row_count = std::ssize(rows),
             .source = image,
             .target = static_cast<char*>(target) + (line * target_pixels() * channels_ * size_),
             .weights = weights,
             .weight_stride = panel_.width(),
             .bias = bias,
             .prefetch = &prefetch});
  }

  MatrixKernels<float> matrices_ = best_kernels<MatrixKernels<float>>();
  Kernel kernel_;
  int64_t size_;  // of an activation, in bytes
  int64_t channels_;
  WeightPanel<float> panel_;
  int threads_;
  ScratchLayout scratch_;

 private:
  int64_t batch_;
  Axis along_;
  bool to_features_;
  int64_t source_lines_ = 0;  // in an image
  int64_t new_lines_ = 0;
  std::vector<std::vector<Tap>> rows_;  // for each line of a target image
};

class Convolution final : public ByLines {
 public:
  Convolution(const Geometry& geometry, Direction direction, Element type, Kernel kernel,
              int threads)
      : ByLines(geometry, direction, type, kernel, threads),
        panels_(scratch_.reserve<float>(panel_.size(), threads_)),
        biases_(scratch_.reserve<float>(panel_.width(), threads_)),
        weight_group_step_(geometry.weight_group_step()),
        all_pixels_(geometry.batch * source_lines() * source_pixels()) {
    // A narrower line would read the product's weights too often for its few pixels.
    constexpr int64_t kFewestPixels = 24;
    const Axis& down = geometry.axes[1];
    const bool leaves_cache = all_pixels_ * channels_ * size_ > threads_ * core_cache_bytes() / 2;
    if (direction == Direction::ToFeatures && type == Element::F32 && down.dilation == 1 &&
        down.taps <= kMostHeldLines && source_pixels() >= kFewestPixels && leaves_cache) {
      held_lines_ = down.taps;
      lines_ = scratch_.reserve<float>(held_lines_ * line_size(), threads_);
    }
  }

  [[nodiscard]] bool takes_prologue(Tile result) const override {
    return held_lines_ > 0 && result.end_row == all_pixels_ && result.end_column == channels_;
  }

  [[nodiscard]] bool takes_epilogue() const override { return true; }

  [[nodiscard]] PackedForm packed_form() const override {
    std::vector<int64_t> layout = panel_.tap_offsets();
    layout.insert(layout.end(), {channels_, weight_group_step_});
    return {sizeof(float) * panel_.size(), convolving::Weight, "depthwise", std::move(layout)};
  }

  void prepack(void* const* data, std::byte* /*scratch*/, std::byte* packed) const override {
    panel_.pack(matrices_, static_cast<const float*>(data[convolving::Weight]), {0, 1},
                {0, channels_}, reinterpret_cast<float*>(packed));
  }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    on_workers(std::min<int64_t>(threads_, lines()), [&](int worker, int workers) {
      auto* weights = reinterpret_cast<float*>(const_cast<std::byte*>(extras.packed));
      if (weights == nullptr) {
        weights = panels_.in(scratch, worker);
        prepack(data, scratch, reinterpret_cast<std::byte*>(weights));
      }
      float* const bias = biases_.in(scratch, worker);
      std::fill_n(bias, panel_.width(), 0.0F);
      if (const auto* given = static_cast<const float*>(data[convolving::Bias]))
        std::copy_n(given, channels_, bias);
      const Interval mine = share(lines(), worker, workers);
      int64_t next_source = 0;
      for (int64_t line = mine.begin; line < mine.end; ++line) {
        if (extras.prologue == nullptr) {
          run_line(data[convolving::Source], data[convolving::Target], weights, bias, line);
        } else {
          float* const held = lines_.in(scratch, worker);
          const std::array rows = request_rows(*extras.prologue, line, held, next_source);
          run_line(reinterpret_cast<const char*>(held), std::span(rows).first(rows_of(line).size()),
                   {}, data[convolving::Target], weights, bias, line);
        }
        if (extras.epilogue == nullptr) continue;
        (*extras.epilogue)({line * target_pixels(), (line + 1) * target_pixels()}, {0, channels_});
      }
    });
  }

 private:
  static constexpr int64_t kMostHeldLines = 7;

  // The source's latest lines take turns in `held`. Those from `next_source` on are not there yet.
  std::array<Tap, kMostHeldLines> request_rows(const Prologue& prologue, int64_t line, float* held,
                                               int64_t& next_source) const {
    std::array<Tap, kMostHeldLines> rows{};
    for (size_t count = 0; const Tap& row : rows_of(line)) {
      const int64_t source = (image_of(line) * source_lines()) + (row.source / line_size());
      const int64_t place = source % held_lines_ * line_size();
      rows.at(count++) = {row.index, place};
      if (source < next_source) continue;
      prologue({source * source_pixels(), (source + 1) * source_pixels()}, held + place);
      next_source = source + 1;
    }
    return rows;
  }

  ScratchArray<float> panels_, biases_, lines_;
  int64_t weight_group_step_;
  int64_t all_pixels_;      // of the source
  int64_t held_lines_ = 0;  // 0 if it takes no prologue
};

class WeightGradient final : public ByLines {
 public:
  WeightGradient(const Geometry& geometry, Element type, Kernel kernel, int threads)
      : ByLines(geometry, Direction::ToFeatures, type, kernel, threads),
        totals_(scratch_.reserve<float>(panel_.size(), threads_)),
        recent_(scratch_.reserve<float>(panel_.size(), threads_)) {}

  void run(void* const* data, std::byte* scratch) const override {
    constexpr int64_t stretch = 32;  // lines that single precision sums accurately
    for_each_task(threads_, threads_, [&](int64_t part, int) {
      float* const total = totals_.in(scratch, part);
      float* const recent = recent_.in(scratch, part);
      std::fill_n(total, panel_.size(), 0.0F);
      const Interval mine = share(lines(), part, threads_);
      for (int64_t first = mine.begin; first < mine.end; first += stretch) {
        std::fill_n(recent, panel_.size(), 0.0F);
        for (int64_t line = first; line < std::min(first + stretch, mine.end); ++line)
          run_line(data[correlating::Image], data[correlating::Features], recent, nullptr, line);
        matrices_.accumulate(recent, total, panel_.size());
      }
    });
    for (int part = 1; part < threads_; ++part)
      matrices_.accumulate(totals_.in(scratch, part), totals_.in(scratch), panel_.size());
    panel_.unpack(matrices_, totals_.in(scratch), {0, 1}, {0, channels_},
                  static_cast<float*>(data[correlating::GradWeight]));
  }

 private:
  ScratchArray<float> totals_, recent_;
};

DepthwiseLineKernels::Set kernels_of(const Geometry& geometry, DLDataType dtype) {
  const Axis& along = geometry.axes[2];
  if (!geometry.is_depthwise() || geometry.rank > 2 || along.dilation != 1 || along.padding < 0 ||
      geometry.groups == 0 || geometry.feature_pixels() == 0 || along.image == 0 ||
      (!is_f32(dtype) && !is_bf16(dtype)))
    return {};
  return best_kernels<DepthwiseLineKernels>().find(element_of(dtype), along.taps, along.stride);
}

}  // namespace

RoutinePointer try_depthwise_lines(Convolving problem, int threads) {
  const auto kernels = kernels_of(problem.geometry(), problem.source.dtype);
  const Kernel kernel =
      problem.direction == Direction::ToFeatures ? kernels.to_features : kernels.to_image;
  if (kernel == nullptr) return nullptr;
  return convert_operands({.reads = {&problem.weight, &problem.bias},
                           .type = kF32,
                           .untouched = {&problem.source, &problem.target}},
                          threads, [&]() -> RoutinePointer {
                            return std::make_unique<Convolution>(
                                problem.geometry(), problem.direction,
                                element_of(problem.source.dtype), kernel, threads);
                          });
}

RoutinePointer try_depthwise_lines(Correlating problem, int threads) {
  const Kernel kernel = kernels_of(problem.geometry(), problem.image.dtype).to_weights;
  if (kernel == nullptr) return nullptr;
  return convert_operands({.writes = {&problem.grad_weight},
                           .type = kF32,
                           .untouched = {&problem.features, &problem.image}},
                          threads, [&]() -> RoutinePointer {
                            return std::make_unique<WeightGradient>(problem.geometry(),
                                                                    element_of(problem.image.dtype),
                                                                    kernel, threads);
                          });
}

}  // namespace graphopt::runtime
