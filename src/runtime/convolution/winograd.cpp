// 3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 multiplications for a tile of 2x2
// results instead of 36. Its coefficients are 1 and 1/2, so unlike larger tiles it is about as
// accurate as the direct sum.
#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>
#include <vector>

#include "runtime/convolution/algorithms.h"
#include "runtime/convolution/weight_panel.h"
#include "runtime/convolution/windows.h"
#include "runtime/epilogue.h"

namespace graphopt::runtime {
namespace {

constexpr int64_t planes = 16;
constexpr int64_t taps = 9;
constexpr int64_t max_channels = 64;  // of each side, in a block
constexpr int64_t max_tiles = 48;     // in a block
constexpr std::array<float, max_channels> zeros{};

// The transforms can turn an infinity into a NaN. When a result is not finite, the dense algorithm
// computes all of it again.
class Winograd : public Routine {
 public:
  [[nodiscard]] size_t scratch_bytes() const final {
    return std::max(scratch_.bytes(), dense_->scratch_bytes());
  }

  void run(void* const* data, std::byte* scratch) const final { run_with(data, scratch, {}); }

  // An epilogue overwrites none of its own operands but this result, so it too can run again.
  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const final {
    if (!run_if_finite(data, scratch, extras))
      dense_->run_with(data, scratch, {.epilogue = extras.epilogue});
  }

 protected:
  Winograd(const Geometry& geometry, Direction direction, int threads, RoutinePointer dense)
      : sources_(geometry, direction, true),
        targets_(geometry, direction, false),
        rows_(geometry.source_channels(direction)),
        columns_(geometry.target_channels(direction)),
        depth_(even_block(rows_.count, max_channels, matrices_.lanes)),
        panel_(geometry, rows_, depth_, columns_,
               even_block(columns_.count, max_channels, matrices_.lanes)),
        row_blocks_(ceil_div(rows_.count, depth_)),
        column_blocks_(ceil_div(columns_.count, panel_.width())),
        threads_(useful_threads(geometry.work() / 2, threads)),
        source_planes_(reserve_planes(max_tiles)),
        target_planes_(reserve_planes(max_tiles)),
        dense_(std::move(dense)) {}

  virtual bool run_if_finite(void* const* data, std::byte* scratch, const Extras& extras) const = 0;

  // A spare cache line keeps the planes out of a single cache set.
  static constexpr int64_t plane_stride(int64_t tiles) {
    return (tiles * max_channels) + (cache_line / int64_t{sizeof(float)});
  }

  static WinogradTiles tiles_in(float* memory, int64_t count, int64_t channels) {
    return {memory, count, channels, max_channels, plane_stride(count)};
  }

  static Matrix<float> plane_of(WinogradTiles tiles, int64_t plane) {
    return {tiles.data + (plane * tiles.plane_stride), tiles.tile_stride};
  }

  // The address of each tap of each row of a weight panel.
  [[nodiscard]] std::array<float*, taps * max_channels> locate_taps(float* panel,
                                                                    bool flipped) const {
    std::array<float*, taps * max_channels> found{};
    for (int64_t row = 0; row < depth_; ++row) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        found[(row * taps) + tap] = panel + panel_.offset(flipped ? taps - 1 - tap : tap, row);
      }
    }
    return found;
  }

  [[nodiscard]] Interval row_block(int64_t index) const {
    return block_at(index * depth_, depth_, {0, rows_.count});
  }
  [[nodiscard]] Interval column_block(int64_t index) const {
    return block_at(index * panel_.width(), panel_.width(), {0, columns_.count});
  }

  ScratchArray<float> reserve_planes(int64_t tiles) {
    return scratch_.reserve<float>(planes * plane_stride(tiles), threads_);
  }

  MatrixKernels<float> matrices_ = best_kernels<MatrixKernels<float>>();
  WinogradKernels kernels_ = best_kernels<WinogradKernels>();
  Windows sources_;
  Windows targets_;
  Channels rows_;     // of the weights: the source's
  Channels columns_;  // the target's
  int64_t depth_;     // rows in a block
  WeightPanel<float> panel_;
  int64_t row_blocks_;
  int64_t column_blocks_;
  int threads_;
  ScratchLayout scratch_;
  ScratchArray<float> source_planes_;
  ScratchArray<float> target_planes_;

 private:
  RoutinePointer dense_;
};

// The weights are encoded first, unless they are frozen. A task then encodes a block of windows
// once, and multiplies it by all of its columns of weights.
class WinogradConvolution final : public Winograd {
 public:
  WinogradConvolution(const Geometry& geometry, Direction direction, int threads)
      : Winograd(geometry, direction, threads,
                 make_dense_convolution<float>(geometry, direction, threads)),
        flips_taps_(direction == Direction::ToImage),
        column_parts_(choose_column_parts()),
        // Fewer windows would read the weights faster than the last-level cache supplies them.
        step_(std::clamp(core_cache_bytes() / 3 / 4 / planes / rows_.count, max_tiles / 2,
                         max_tiles)),
        outside_(rows_.count),
        encoded_(scratch_.reserve<float>(planes * source_plane_stride(), threads_)),
        weights_(scratch_.reserve<float>(column_blocks_ * planes * weight_plane_stride())) {}

  [[nodiscard]] bool takes_epilogue() const override { return true; }

  [[nodiscard]] PackedForm packed_form() const override {
    std::vector<int64_t> layout = panel_.tap_offsets();
    layout.insert(layout.end(), {flips_taps_ ? 1 : 0, rows_.count, rows_.weight_step,
                                 columns_.count, columns_.weight_step});
    return {weights_.copy_bytes, convolving::Weight, "Winograd", std::move(layout)};
  }

  void prepack(void* const* data, std::byte* scratch, std::byte* packed) const override {
    static_assert(planes * max_tiles >= taps * (max_channels + 1));
    for_each_task(threads_, column_blocks_ * row_blocks_, [&](int64_t task, int worker) {
      const Interval rows = row_block(task % row_blocks_);
      const Interval columns = column_block(task / row_blocks_);
      float* panel = source_planes_.in(scratch, worker);
      panel_.pack(matrices_, static_cast<const float*>(data[convolving::Weight]), rows, columns,
                  panel);
      float* first = reinterpret_cast<float*>(packed) +
                     (task / row_blocks_ * planes * weight_plane_stride()) +
                     (rows.begin * panel_.width());
      kernels_.encode_weights(
          locate_taps(panel, flips_taps_).data(),
          {first, rows.size(), columns.size(), panel_.width(), weight_plane_stride()});
    });
  }

 private:
  // Threads that share windows encode them twice, and threads that share columns read the weights
  // twice. The first is cheaper only while there are few windows.
  [[nodiscard]] int64_t choose_column_parts() const {
    return targets_.count() >= max_tiles * threads_ ? 1 : std::gcd(column_blocks_, threads_);
  }

  [[nodiscard]] int64_t tile_stride() const { return rows_.count + (cache_line / 4); }
  [[nodiscard]] int64_t source_plane_stride() const {
    return (round_up(step_, tile_height) * tile_stride()) + (cache_line / 4);
  }
  [[nodiscard]] int64_t weight_plane_stride() const {
    return (rows_.count * panel_.width()) + (cache_line / 4);
  }

  bool run_if_finite(void* const* data, std::byte* scratch, const Extras& extras) const override {
    const auto* weights = reinterpret_cast<const float*>(extras.packed);
    if (weights == nullptr) {
      prepack(data, scratch, reinterpret_cast<std::byte*>(weights_.in(scratch)));
      weights = weights_.in(scratch);
    }
    std::atomic<bool> is_finite = true;
    for_each_task(threads_, threads_, [&](int64_t task, int worker) {
      const Interval windows =
          share(targets_.count(), task / column_parts_, threads_ / column_parts_);
      const Interval columns = share(column_blocks_, task % column_parts_, column_parts_);
      const int64_t step = even_block(windows.size(), step_, tile_height);
      for (int64_t first = windows.begin; first < windows.end; first += step) {
        if (!convolve(data, weights, extras, block_at(first, step, windows),
                      block_at(first + step, step, windows), columns, scratch, worker))
          is_finite = false;
      }
    });
    return is_finite;
  }

  bool convolve(void* const* data, const float* weights, const Extras& extras, Interval block,
                Interval next, Interval column_blocks, std::byte* scratch, int worker) const {
    const auto* source = static_cast<const float*>(data[convolving::Source]);
    const auto* bias = static_cast<const float*>(data[convolving::Bias]);
    std::array<const float*, planes * max_tiles> window_pixels;
    sources_.locate(source, block, outside_.data(), window_pixels.data());
    const WinogradTiles encoded{encoded_.in(scratch, worker), block.size(), rows_.count,
                                tile_stride(), source_plane_stride()};
    kernels_.encode_source(window_pixels.data(), encoded);

    bool is_finite = true;
    std::array<Prefetch, 2> prefetches;
    prefetches[0] = paced(matrices_, sources_.prefetch(source, next, rows_.count), block.size(),
                          column_blocks.size() * panel_.width(), planes);
    for (int64_t index = column_blocks.begin; index < column_blocks.end; ++index) {
      const Interval columns = column_block(index);
      const WinogradTiles products =
          tiles_in(target_planes_.in(scratch, worker), block.size(), columns.size());
      for (int64_t plane = 0; plane < planes; ++plane) {
        const float* factor = weights + (((index * planes) + plane) * weight_plane_stride());
        prefetches[1] =
            paced(matrices_,
                  prefetch_of<float>({factor + weight_plane_stride()}, 1, weight_plane_stride()),
                  block.size(), columns.size(),
                  std::min<int64_t>(ceil_div(rows_.count, prefetch_interval), 8));
        multiply<float>(matrices_, {block.size(), columns.size(), rows_.count},
                        plane_of(encoded, plane), {factor, panel_.width(), matrices_.panel_width},
                        {}, plane_of(products, plane).rows(), prefetches);
      }
      std::array<float*, 4 * max_tiles> pixels;
      targets_.locate<float>(static_cast<float*>(data[convolving::Target]) + columns.begin, block,
                             nullptr, pixels.data());
      is_finite &= kernels_.decode_target(
          products, bias != nullptr ? bias + columns.begin : nullptr, pixels.data());
      if (extras.epilogue != nullptr)
        targets_.for_each_stretch(block, [&](Interval some) { (*extras.epilogue)(some, columns); });
    }
    return is_finite;
  }

  bool flips_taps_;
  int64_t column_parts_;
  int64_t step_;                // windows in a block
  std::vector<float> outside_;  // zeros, for a pixel in the padding
  ScratchArray<float> encoded_, weights_;
};

class WinogradWeightGradient final : public Winograd {
 public:
  WinogradWeightGradient(const Geometry& geometry, int threads)
      : Winograd(geometry, Direction::ToFeatures, threads,
                 make_dense_weight_gradient<float>(geometry, threads)),
        blocks_(row_blocks_ * column_blocks_),
        parts_(std::min(parts_to_balance(blocks_, threads_), targets_.count())),
        weight_planes_(reserve_planes(depth_)),
        panels_(scratch_.reserve<float>(panel_.size(), parts_ > 1 ? blocks_ * parts_ : threads_)) {}

 private:
  bool run_if_finite(void* const* data, std::byte* scratch,
                     const Extras& /*extras*/) const override {
    std::atomic<bool> is_finite = true;
    const auto write = [&](int64_t block, const float* panel) {
      panel_.unpack(matrices_, panel, row_block(block % row_blocks_),
                    column_block(block / row_blocks_),
                    static_cast<float*>(data[correlating::GradWeight]));
    };
    for_each_task(threads_, parts_ * blocks_, [&](int64_t task, int worker) {
      float* panel = panels_.in(scratch, parts_ > 1 ? task : worker);
      // Partial panels are added whole, including what no transform writes.
      if (parts_ > 1) std::fill_n(panel, panel_.size(), 0.0F);
      const Interval windows = share(targets_.count(), task / blocks_, parts_);
      if (!sum_windows(data, windows, task % blocks_, panel, scratch, worker)) is_finite = false;
      if (parts_ == 1) write(task, panel);
    });
    for_each_task(threads_, parts_ > 1 ? blocks_ : 0, [&](int64_t block, int) {
      float* panel = panels_.in(scratch, block);
      for (int64_t part = 1; part < parts_; ++part) {
        matrices_.accumulate(panels_.in(scratch, (part * blocks_) + block), panel, panel_.size());
      }
      write(block, panel);
    });
    return is_finite;
  }

  // out = a^T b, or out += a^T b, in each plane
  void multiply_planes(WinogradTiles a, WinogradTiles b, WinogradTiles out, bool accumulates,
                       std::array<Prefetch, 2> prefetches) const {
    for (Prefetch& prefetch : prefetches) {
      prefetch = paced(matrices_, prefetch, out.count, out.channels, planes);
    }
    for (int64_t plane = 0; plane < planes; ++plane) {
      const Rows<float> sums = plane_of(out, plane).rows();
      multiply<float>(matrices_, {out.count, out.channels, b.count},
                      plane_of(a, plane).transposed(),
                      {plane_of(b, plane).data, b.tile_stride, matrices_.panel_width},
                      accumulates ? sums : Rows<float>{}, sums, prefetches);
    }
  }

  WinogradTiles encode(WinogradKernels::Encode transform, const Windows& side, const float* tensor,
                       Interval windows, int64_t channels, float* memory) const {
    std::array<const float*, planes * max_tiles> pixels;
    side.locate(tensor, windows, zeros.data(), pixels.data());
    const WinogradTiles tiles = tiles_in(memory, windows.size(), channels);
    transform(pixels.data(), tiles);
    return tiles;
  }

  bool sum_windows(void* const* data, Interval windows, int64_t index, float* panel,
                   std::byte* scratch, int worker) const {
    const Interval rows = row_block(index % row_blocks_);
    const Interval columns = column_block(index / row_blocks_);
    const float* image = static_cast<const float*>(data[correlating::Image]) + rows.begin;
    const float* features = static_cast<const float*>(data[correlating::Features]) + columns.begin;
    const auto* gradient = static_cast<const float*>(data[correlating::GradWeight]);
    const WinogradTiles sums =
        tiles_in(weight_planes_.in(scratch, worker), rows.size(), columns.size());

    const int64_t step = even_block(windows.size(), max_tiles);
    for (int64_t first = windows.begin; first < windows.end; first += step) {
      const Interval block = block_at(first, step, windows);
      const Interval next = block_at(block.end, step, windows);
      multiply_planes(encode(kernels_.encode_source, sources_, image, block, rows.size(),
                             source_planes_.in(scratch, worker)),
                      encode(kernels_.encode_target_gradient, targets_, features, block,
                             columns.size(), target_planes_.in(scratch, worker)),
                      sums, first > windows.begin,
                      {targets_.prefetch(features, next, columns.size()),
                       next.empty() ? panel_.prefetch(gradient, rows, columns)
                                    : sources_.prefetch(image, next, rows.size())});
    }
    return kernels_.decode_weight_gradient(sums, nullptr, locate_taps(panel, false).data());
  }

  int64_t blocks_;
  int64_t parts_;  // of the windows
  ScratchArray<float> weight_planes_, panels_;
};

}  // namespace

bool suits_winograd(const Geometry& geometry, Direction direction) {
  const auto is_plain = [](const Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  const auto fills_vectors = [](Channels channels) {
    return channels.count >= 32 && channels.count % 16 == 0;
  };
  if (geometry.rank != 2 || geometry.groups != 1 || !is_plain(geometry.axes[1]) ||
      !is_plain(geometry.axes[2]) || !fills_vectors(geometry.image_channels) ||
      !fills_vectors(geometry.feature_channels)) {
    return false;
  }

  // Multiplications for a pair of channels. The dense algorithm skips the padding, while here the
  // transforms add a third, and those of the weights as much as eight more tiles.
  int64_t dense = geometry.batch;
  for (const Axis& axis : std::span(geometry.axes).last(2)) {
    dense *= axis.inside(0).size() + axis.inside(1).size() + axis.inside(2).size();
  }
  return planes * (Windows(geometry, direction, false).count() + 8) * 4 / 3 < dense;
}

RoutinePointer make_winograd_convolution(const Geometry& geometry, Direction direction,
                                         int threads) {
  return std::make_unique<WinogradConvolution>(geometry, direction, threads);
}

RoutinePointer make_winograd_weight_gradient(const Geometry& geometry, int threads) {
  return std::make_unique<WinogradWeightGradient>(geometry, threads);
}

}  // namespace graphopt::runtime
