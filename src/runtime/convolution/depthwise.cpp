// Convolutions with one channel in each group. Memory bounds their speed, so a task finishes all
// regions of a few lines of the image before it moves on.
#include <algorithm>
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
        panels_(scratch_.reserve<T>(panel_.size(), threads_)) {
    const int64_t bytes = geometry.batch * int64_t{sizeof(T)} *
                          (geometry.image_batch_step() + geometry.feature_batch_step());
    slices_per_thread_ = ceil_div(bytes, threads_ * core_cache_bytes() / 2);
  }

  // Calls body(pixels, targets) for a thread's share of the pixels.
  template <typename Body>
  void for_each_block(const T* source, int64_t thread, const Body& body) const {
    for (int64_t slice = 0; slice < slices_per_thread_; ++slice) {
      for (const Region& region : regions_) {
        for_each_pixel_block<32>(region, (thread * slices_per_thread_) + slice,
                                 threads_ * slices_per_thread_,
                                 [&](int64_t count, const int64_t* from, const int64_t* to) {
                                   body({count,
                                         channels_,
                                         region.taps.data(),
                                         std::ssize(region.taps),
                                         {source, 0, from}},
                                        to);
                                 });
      }
    }
  }

  MatrixKernels<T> matrices_ = best_kernels<MatrixKernels<T>>();
  DepthwiseKernels<T> kernels_ = best_kernels<DepthwiseKernels<T>>();
  int64_t channels_;
  std::vector<Region> regions_;
  WeightPanel<T> panel_;
  int threads_;
  int64_t slices_per_thread_ = 0;
  ScratchLayout scratch_;
  ScratchArray<T> panels_;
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
      this->for_each_block(static_cast<const T*>(data[convolving::Source]), thread,
                           [&](const DepthwisePixels<T>& pixels, const int64_t* targets) {
                             this->kernels_.convolve(
                                 pixels, {weights, this->panel_.width()},
                                 static_cast<const T*>(data[convolving::Bias]),
                                 {static_cast<T*>(data[convolving::Target]), 0, targets});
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
      this->for_each_block(static_cast<const T*>(data[correlating::Image]), thread,
                           [&](const DepthwisePixels<T>& pixels, const int64_t* targets) {
                             this->kernels_.accumulate_gradient(
                                 pixels,
                                 {static_cast<const T*>(data[correlating::Features]), 0, targets},
                                 {sums, this->panel_.width()});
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
