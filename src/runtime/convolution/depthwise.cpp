// Convolutions with one channel in each group. Memory bounds their speed, so a task finishes all
// regions of a few lines of the image before it moves on.
#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/convolution/algorithms.h"
#include "runtime/convolution/weight_panel.h"

namespace graphopt::runtime {
namespace {

template <typename T>
class Depthwise : public Routine {
 public:
  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

 protected:
  Depthwise(const Geometry& geometry, Direction direction, int threads)
      : channels_(geometry.groups),
        regions_(find_regions(geometry, direction)),
        // Each channel has one weight for a tap, so the panel's rows are the taps.
        panel_(geometry, {1, geometry.taps()}, 1, {channels_, geometry.weight_group_step()},
               round_up(channels_, matrices_.lanes)),
        threads_(useful_threads(geometry.work(), threads)),
        panels_(scratch_.reserve<T>(panel_.size(), threads_)),
        source_size_(geometry.batch * geometry.image_batch_step()),
        target_size_(geometry.batch * geometry.feature_batch_step()) {
    if (direction == Direction::ToImage) std::swap(source_size_, target_size_);
    slices_per_thread_ = ceil_div((source_size_ + target_size_) * int64_t{sizeof(T)},
                                  threads_ * core_cache_bytes() / 8);
  }

  // Calls body(pixels) for a thread's share of the pixels. A slice of each region lies in about
  // that slice of each tensor, which tells what to prefetch.
  template <typename Body>
  void for_each_block(const T* source, const T* target, int64_t thread, const Body& body) const {
    if (target_size_ == 0) return;
    const int64_t slices = threads_ * slices_per_thread_;
    const Interval mine = share(slices, thread, threads_);
    for (int64_t slice = mine.begin; slice < mine.end; ++slice) {
      const auto next_slice = [&](const T* tensor, int64_t size) {
        if (slice + 1 == mine.end) return Prefetch{};
        const Interval next = share(size, slice + 1, slices);
        return prefetch_of<T>({tensor + next.begin}, 1, next.size());
      };
      Prefetch sources = next_slice(source, source_size_);
      Prefetch targets = next_slice(target, target_size_);
      const auto visit = [&](const Region& region, int64_t count, const int64_t* from,
                             const int64_t* to) {
        targets.pace = ceil_div(count * matrices_.lanes * int64_t{sizeof(T)}, cache_line);
        sources.pace = ceil_div(targets.pace * source_size_, target_size_);
        body({count, channels_, region.taps.data(), std::ssize(region.taps), source, from, to,
              panel_.width(), &sources, &targets});
      };
      for (const Region& region : regions_) {
        for_each_pixel_block<32>(region, slice, slices,
                                 [&](auto... pixels) { visit(region, pixels...); });
      }
    }
  }

  MatrixKernels<T> matrices_ = best_kernels<MatrixKernels<T>>();
  DepthwiseKernels<T> kernels_ = best_kernels<DepthwiseKernels<T>>();
  int64_t channels_;
  std::vector<Region> regions_;
  WeightPanel<T> panel_;
  int threads_;

  ScratchLayout scratch_;
  ScratchArray<T> panels_;
  int64_t source_size_;
  int64_t target_size_;
  int64_t slices_per_thread_ = 0;
};

template <typename T>
class DepthwiseConvolution final : public Depthwise<T> {
 public:
  DepthwiseConvolution(const Geometry& geometry, Direction direction, int threads)
      : Depthwise<T>(geometry, direction, threads) {}

  void run(void* const* data, std::byte* scratch) const override {
    for_each_task(this->threads_, this->threads_, [&](int64_t thread, int) {
      T* weights = this->panels_.in(scratch, thread);
      this->panel_.pack(this->matrices_, static_cast<const T*>(data[convolving::Weight]), {0, 1},
                        {0, this->channels_}, weights);
      this->for_each_block(static_cast<const T*>(data[convolving::Source]),
                           static_cast<const T*>(data[convolving::Target]), thread,
                           [&](const DepthwisePixels<T>& pixels) {
                             this->kernels_.convolve(pixels, weights,
                                                     static_cast<const T*>(data[convolving::Bias]),
                                                     static_cast<T*>(data[convolving::Target]));
                           });
    });
  }
};

template <typename T>
class DepthwiseWeightGradient final : public Depthwise<T> {
 public:
  DepthwiseWeightGradient(const Geometry& geometry, int threads)
      : Depthwise<T>(geometry, Direction::ToFeatures, threads) {}

  void run(void* const* data, std::byte* scratch) const override {
    for_each_task(this->threads_, this->threads_, [&](int64_t thread, int) {
      T* sums = this->panels_.in(scratch, thread);
      std::fill_n(sums, this->panel_.size(), T{0});
      this->for_each_block(static_cast<const T*>(data[correlating::Image]),
                           static_cast<const T*>(data[correlating::Features]), thread,
                           [&](const DepthwisePixels<T>& pixels) {
                             this->kernels_.accumulate_gradient(
                                 pixels, static_cast<const T*>(data[correlating::Features]), sums);
                           });
    });
    T* total = this->panels_.in(scratch);
    for (int thread = 1; thread < this->threads_; ++thread) {
      this->matrices_.accumulate(this->panels_.in(scratch, thread), total, this->panel_.size());
    }
    this->panel_.unpack(this->matrices_, total, {0, 1}, {0, this->channels_},
                        static_cast<T*>(data[correlating::GradWeight]));
  }
};

}  // namespace

template <typename T>
RoutinePointer make_depthwise_convolution(const Geometry& geometry, Direction direction,
                                          int threads) {
  return std::make_unique<DepthwiseConvolution<T>>(geometry, direction, threads);
}

template <typename T>
RoutinePointer make_depthwise_weight_gradient(const Geometry& geometry, int threads) {
  return std::make_unique<DepthwiseWeightGradient<T>>(geometry, threads);
}

template RoutinePointer make_depthwise_convolution<float>(const Geometry&, Direction, int);
template RoutinePointer make_depthwise_convolution<double>(const Geometry&, Direction, int);
template RoutinePointer make_depthwise_weight_gradient<float>(const Geometry&, int);
template RoutinePointer make_depthwise_weight_gradient<double>(const Geometry&, int);

}  // namespace graphopt::runtime
