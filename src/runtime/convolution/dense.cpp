// Convolution as products that read their pixels in place. A task packs one panel of weights at a
// time and uses it while it is in cache, so the weights cross the memory bus once.
#include <algorithm>
#include <vector>

#include "runtime/convolution/algorithms.h"
#include "runtime/convolution/weight_panel.h"
#include "runtime/epilogue.h"

namespace graphopt::runtime {
namespace {

template <typename T>
class DenseConvolution final : public Routine {
 public:
  DenseConvolution(const Geometry& geometry, Direction direction, int threads)
      : groups_(geometry.groups),
        weight_group_step_(geometry.weight_group_step()),
        sources_(geometry.source_channels(direction)),
        targets_(geometry.target_channels(direction)),
        regions_(find_regions(geometry, direction)),
        depth_(even_block(sources_.count, panel_rows() / geometry.taps())),
        panel_(geometry, sources_, depth_, targets_, even_panel_width(kernels_, targets_.count)),
        panels_(ceil_div(targets_.count, panel_.width())),
        threads_(useful_threads(geometry.work(), threads)),
        parts_(parts_to_balance(groups_ * panels_, threads_)),
        panel_memory_(scratch_.reserve<T>(panel_.size(), threads_)),
        run_memory_(scratch_.reserve<Run>(geometry.taps(), threads_)) {
    int64_t terms = 0;
    for (const Region& region : regions_) {
      pixels_ += region.size();
      terms += region.size() * std::ssize(region.taps);
    }
    mean_taps_ = terms / std::max<int64_t>(pixels_, 1);
  }

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  [[nodiscard]] PackedForm packed_form() const override {
    std::vector<int64_t> layout = {sizeof(T),
                                   groups_,
                                   weight_group_step_,
                                   sources_.count,
                                   sources_.weight_step,
                                   targets_.count,
                                   targets_.weight_step,
                                   depth_,
                                   panel_.width()};
    layout.insert(layout.end(), panel_.tap_offsets().begin(), panel_.tap_offsets().end());
    return {sizeof(T) * packed_offset(groups_, 0, 0), convolving::Weight, "dense convolution",
            std::move(layout)};
  }

  void prepack(void* const* data, std::byte* /*scratch*/, std::byte* packed) const override {
    for_each_task(threads_, groups_ * panels_, [&](int64_t task, int) {
      const int64_t group = task / panels_;
      const Interval columns =
          block_at(task % panels_ * panel_.width(), panel_.width(), {0, targets_.count});
      for (int64_t first = 0; first < sources_.count; first += depth_) {
        panel_.pack(kernels_,
                    static_cast<const T*>(data[convolving::Weight]) + (group * weight_group_step_),
                    block_at(first, depth_, {0, sources_.count}), columns,
                    reinterpret_cast<T*>(packed) + packed_offset(group, columns.begin, first));
      }
    });
  }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  [[nodiscard]] bool takes_epilogue() const override { return true; }

  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    for_each_task(threads_, parts_ * groups_ * panels_, [&](int64_t task, int worker) {
      const int64_t first_column = task % panels_ * panel_.width();
      convolve(data, task / panels_ % groups_,
               block_at(first_column, panel_.width(), {0, targets_.count}),
               task / panels_ / groups_, extras, panel_memory_.in(scratch, worker),
               run_memory_.in(scratch, worker));
    });
  }

 private:
  [[nodiscard]] int64_t panel_rows() const {
    return core_cache_bytes() / 3 / (kernels_.panel_width * int64_t{sizeof(T)});
  }

  // Panels lie in the order in which tasks use them.
  [[nodiscard]] int64_t packed_offset(int64_t group, int64_t column, int64_t channel) const {
    const int64_t panel = (group * panels_) + (column / panel_.width());
    return ((panel * ceil_div(sources_.count, depth_)) + (channel / depth_)) * panel_.size();
  }

  // Returns their number.
  int64_t list_runs(const Region& region, int64_t channels, Run* runs) const {
    int64_t count = 0;
    for (const Tap& tap : region.taps) {
      count = append_run(runs, count, {tap.source, panel_.offset(tap.index, 0), channels}, 1,
                         panel_.width());
    }
    return count;
  }

  // The next block of channels, or else the first of the next task.
  [[nodiscard]] Prefetch next_weights(const T* weight, Interval channels, Interval columns) const {
    const Interval all_channels{0, sources_.count};
    if (channels.end < sources_.count) {
      return panel_.prefetch(weight, block_at(channels.end, depth_, all_channels), columns);
    }
    if (columns.end == targets_.count) return {};
    return panel_.prefetch(weight, block_at(0, depth_, all_channels),
                           block_at(columns.end, panel_.width(), {0, targets_.count}));
  }

  void convolve(void* const* data, int64_t group, Interval columns, int64_t part,
                const Extras& extras, T* memory, Run* runs) const {
    const auto* packed = reinterpret_cast<const T*>(extras.packed);
    const int64_t first_target = (group * targets_.count) + columns.begin;
    const T* source = static_cast<const T*>(data[convolving::Source]) + (group * sources_.count);
    const T* weight =
        static_cast<const T*>(data[convolving::Weight]) + (group * weight_group_step_);
    const T* bias = static_cast<const T*>(data[convolving::Bias]);
    T* target = static_cast<T*>(data[convolving::Target]) + first_target;
    const Rows<const T> start{bias != nullptr ? bias + first_target : nullptr};

    // Without source channels there is still one pass, which writes the bias or zeros.
    for (int64_t first = 0; first == 0 || first < sources_.count; first += depth_) {
      const Interval channels = block_at(first, depth_, {0, sources_.count});
      const T* panel = memory;
      Prefetch prefetch = next_weights(weight, channels, columns);
      if (packed == nullptr) {
        panel_.pack(kernels_, weight, channels, columns, memory);
      } else {
        panel = packed + packed_offset(group, columns.begin, first);
        if (prefetch.rows_left > 0)
          prefetch = prefetch_of<T>({panel + panel_.size()}, 1, panel_.size());
      }
      prefetch = paced(kernels_, prefetch, pixels_ / parts_, columns.size(), mean_taps_);
      for (const Region& region : regions_) {
        const int64_t run_count = list_runs(region, channels.size(), runs);
        for_each_pixel_block<192>(
            region, part, parts_, [&](int64_t count, const int64_t* from, const int64_t* to) {
              const Rows<T> out{target, 0, to};
              kernels_.multiply({.rows = count,
                                 .columns = columns.size(),
                                 .runs = runs,
                                 .run_count = run_count,
                                 .a = {source + first, 0, from},
                                 .b = panel,
                                 .b_step = panel_.width(),
                                 .addend = first == 0 ? start : out,
                                 .out = out,
                                 .prefetches = &prefetch,
                                 .prefetch_count = 1});
              if (extras.epilogue != nullptr && channels.end == sources_.count)
                extras.epilogue->at_pixels(to, count, groups_ * targets_.count,
                                           columns + (group * targets_.count));
            });
      }
    }
  }

  MatrixKernels<T> kernels_ = best_kernels<MatrixKernels<T>>();
  int64_t groups_;
  int64_t weight_group_step_;
  Channels sources_;
  Channels targets_;
  std::vector<Region> regions_;
  int64_t depth_;  // source channels in a panel
  WeightPanel<T> panel_;
  int64_t panels_;  // across a group's target channels
  int threads_;
  int64_t parts_;  // of the pixels
  ScratchLayout scratch_;
  ScratchArray<T> panel_memory_;
  ScratchArray<Run> run_memory_;
  int64_t pixels_ = 0;
  int64_t mean_taps_ = 0;
};

}  // namespace

template <typename T>
RoutinePointer make_dense_convolution(const Geometry& geometry, Direction direction, int threads) {
  return std::make_unique<DenseConvolution<T>>(geometry, direction, threads);
}

template RoutinePointer make_dense_convolution<float>(const Geometry&, Direction, int);
template RoutinePointer make_dense_convolution<double>(const Geometry&, Direction, int);

}  // namespace graphopt::runtime
