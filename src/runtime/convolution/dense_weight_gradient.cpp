// A weight gradient as products that sum over pixels. A task accumulates one panel in cache and
// writes it out once. Where panels are too few, threads also divide the pixels.
#include <algorithm>
#include <array>
#include <vector>

#include "runtime/convolution/algorithms.h"
#include "runtime/convolution/weight_panel.h"

namespace graphopt::runtime {
namespace {

constexpr int64_t max_block_pixels = 512;

// Feature pixels that are adjacent along the last axis.
struct Line {
  std::array<int64_t, 2> position;  // on the other axes
  Interval span;
  int64_t image_offset;  // of position 0 on the last axis, like the next
  int64_t block_row;
};

template <typename T>
class DenseWeightGradient final : public Routine {
 public:
  DenseWeightGradient(const Geometry& geometry, int threads)
      : geometry_(geometry),
        tap_groups_(find_tap_groups(geometry)),
        depth_(choose_depth()),
        panel_(geometry, geometry.image_channels, depth_, geometry.feature_channels,
               even_panel_width(kernels_, geometry.feature_channels.count)),
        row_blocks_(ceil_div(geometry.image_channels.count, depth_)),
        column_blocks_(ceil_div(geometry.feature_channels.count, panel_.width())),
        tiles_(geometry.groups * row_blocks_ * column_blocks_),
        threads_(useful_threads(geometry.work(), threads)),
        parts_(parts_to_balance(tiles_, threads_)),
        panels_(scratch_.reserve<T>(panel_.size(), parts_ > 1 ? tiles_ * parts_ : threads_)),
        features_(scratch_.reserve<T>(max_block_pixels * panel_.width(), threads_)),
        lines_(scratch_.reserve<Line>(max_block_pixels, threads_)),
        runs_(scratch_.reserve<Run>(max_block_pixels, threads_)),
        image_rows_(scratch_.reserve<int64_t>(geometry.taps() * depth_, threads_)),
        panel_rows_(scratch_.reserve<int64_t>(geometry.taps() * depth_, threads_)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    const int64_t pixels = geometry_.feature_pixels();
    if (parts_ == 1) {
      for_each_task(threads_, tiles_, [&](int64_t tile, int worker) {
        T* panel = panels_.in(scratch, worker);
        sum_pixels(data, tile_at(tile), {0, pixels}, panel, scratch, worker);
        write(data, tile_at(tile), panel);
      });
      return;
    }
    for_each_task(threads_, parts_ * tiles_, [&](int64_t task, int worker) {
      sum_pixels(data, tile_at(task % tiles_), share(pixels, task / tiles_, parts_),
                 panels_.in(scratch, task), scratch, worker);
    });
    for_each_task(threads_, tiles_, [&](int64_t tile, int) {
      T* panel = panels_.in(scratch, tile);
      for (int64_t part = 1; part < parts_; ++part) {
        kernels_.accumulate(panels_.in(scratch, (part * tiles_) + tile), panel, panel_.size());
      }
      write(data, tile_at(tile), panel);
    });
  }

 private:
  struct Tile {
    int64_t group;
    Interval rows;     // image channels
    Interval columns;  // feature channels
  };

  // Leaves room in the cache for a block of each factor.
  [[nodiscard]] int64_t choose_depth() const {
    const int64_t rows = core_cache_bytes() / 6 / (kernels_.panel_width * int64_t{sizeof(T)});
    const int64_t channels = geometry_.image_channels.count;
    return std::max<int64_t>(
        1, std::min(channels, even_block(channels, std::min<int64_t>(rows / geometry_.taps(), 128),
                                         kernels_.lanes)));
  }

  [[nodiscard]] Tile tile_at(int64_t index) const {
    const int64_t row = index % row_blocks_ * depth_;
    const int64_t column = index / row_blocks_ % column_blocks_ * panel_.width();
    return {index / row_blocks_ / column_blocks_,
            block_at(row, depth_, {0, geometry_.image_channels.count}),
            block_at(column, panel_.width(), {0, geometry_.feature_channels.count})};
  }

  // Returns their number, like `list_runs`.
  int64_t list_lines(Interval pixels, Line* lines) const {
    const auto& [outer, middle, inner] = geometry_.axes;
    int64_t count = 0;
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += lines[count++].span.size()) {
      const int64_t line = pixel / inner.features;
      const int64_t plane = line / middle.features;
      const int64_t z = plane % outer.features;
      const int64_t y = line % middle.features;
      const int64_t x = pixel % inner.features;
      lines[count] = {{z, y},
                      block_at(x, pixels.end - pixel, {0, inner.features}),
                      (plane / outer.features * geometry_.image_batch_step()) +
                          (z * outer.stride * outer.image_step) +
                          (y * middle.stride * middle.image_step),
                      pixel - x - pixels.begin};
    }
    return count;
  }

  int64_t list_runs(const TapGroup& group, const Line* lines, int64_t line_count, Run* runs) const {
    const auto contains = [](Interval range, int64_t at) {
      return range.begin <= at && at < range.end;
    };
    int64_t count = 0;
    for (const Line* line = lines; line != lines + line_count; ++line) {
      const Interval span{std::max(line->span.begin, group.box[2].begin),
                          std::min(line->span.end, group.box[2].end)};
      if (!span.empty() && contains(group.box[0], line->position[0]) &&
          contains(group.box[1], line->position[1])) {
        count = append_run(runs, count,
                           {line->image_offset + (span.begin * image_pixel_step()),
                            (line->block_row + span.begin) * panel_.width(), span.size()},
                           image_pixel_step(), panel_.width());
      }
    }
    return count;
  }

  [[nodiscard]] int64_t image_pixel_step() const {
    return geometry_.axes[2].stride * geometry_.axes[2].image_step;
  }

  void sum_pixels(void* const* data, const Tile& tile, Interval pixels, T* panel,
                  std::byte* scratch, int worker) const {
    const T* image = static_cast<const T*>(data[correlating::Image]) +
                     (tile.group * geometry_.image_channels.count) + tile.rows.begin;
    const Matrix<const T> features{static_cast<const T*>(data[correlating::Features]) +
                                       (tile.group * geometry_.feature_channels.count),
                                   geometry_.axes[2].feature_step};
    T* packed = features_.in(scratch, worker);
    Line* lines = lines_.in(scratch, worker);
    Run* runs = runs_.in(scratch, worker);
    int64_t* image_rows = image_rows_.in(scratch, worker);
    int64_t* panel_rows = panel_rows_.in(scratch, worker);

    // Partial panels are added whole, including what no product writes.
    if (parts_ > 1 || pixels.empty()) std::fill_n(panel, panel_.size(), T{0});
    const int64_t block_size = even_block(pixels.size(), max_block_pixels);
    for (int64_t first = pixels.begin; first < pixels.end; first += block_size) {
      const Interval block = block_at(first, block_size, pixels);
      kernels_.copy(features.from(first, tile.columns.begin).rows(), {packed, panel_.width()},
                    block.size(), tile.columns.size(), Padding::Zeros);
      const int64_t line_count = list_lines(block, lines);
      // After the last block comes the writing of the gradient.
      const Interval next = block_at(block.end, block_size, pixels);
      Prefetch prefetch =
          paced(kernels_,
                next.empty() ? panel_.prefetch(gradient_of(data, tile), tile.rows, tile.columns)
                             : prefetch_of(features.from(next.begin, tile.columns.begin),
                                           next.size(), tile.columns.size()),
                geometry_.taps() * tile.rows.size() / 2, tile.columns.size(), line_count);
      for (const TapGroup& group : tap_groups_) {
        int64_t rows = 0;
        for (const Tap& tap : group.taps) {
          for (int64_t channel = 0; channel < tile.rows.size(); ++channel, ++rows) {
            image_rows[rows] = tap.source + channel;
            panel_rows[rows] = panel_.offset(tap.index, channel);
          }
        }
        const Rows<T> sums{panel, 0, panel_rows};
        kernels_.multiply({.rows = rows,
                           .columns = tile.columns.size(),
                           .runs = runs,
                           .run_count = list_runs(group, lines, line_count, runs),
                           .a = {image, 0, image_rows},
                           .a_step = image_pixel_step(),
                           .b = packed,
                           .b_step = panel_.width(),
                           .addend = first == pixels.begin ? Rows<T>{} : sums,
                           .out = sums,
                           .prefetches = &prefetch,
                           .prefetch_count = prefetch.rows_left > 0 ? 1 : 0});
      }
    }
  }

  T* gradient_of(void* const* data, const Tile& tile) const {
    return static_cast<T*>(data[correlating::GradWeight]) +
           (tile.group * geometry_.weight_group_step());
  }

  void write(void* const* data, const Tile& tile, const T* panel) const {
    panel_.unpack(kernels_, panel, tile.rows, tile.columns, gradient_of(data, tile));
  }

  MatrixKernels<T> kernels_ = best_kernels<MatrixKernels<T>>();
  Geometry geometry_;
  std::vector<TapGroup> tap_groups_;
  int64_t depth_;  // image channels in a panel
  WeightPanel<T> panel_;
  int64_t row_blocks_;
  int64_t column_blocks_;
  int64_t tiles_;
  int threads_;
  int64_t parts_;  // of the pixels
  ScratchLayout scratch_;
  ScratchArray<T> panels_;
  ScratchArray<T> features_;
  ScratchArray<Line> lines_;
  ScratchArray<Run> runs_;
  ScratchArray<int64_t> image_rows_;
  ScratchArray<int64_t> panel_rows_;
};

}  // namespace

template <typename T>
RoutinePointer make_dense_weight_gradient(const Geometry& geometry, int threads) {
  return std::make_unique<DenseWeightGradient<T>>(geometry, threads);
}

template RoutinePointer make_dense_weight_gradient<float>(const Geometry&, int);
template RoutinePointer make_dense_weight_gradient<double>(const Geometry&, int);

}  // namespace graphopt::runtime
