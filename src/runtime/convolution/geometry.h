// The shape of a convolution, and which of its pixels meet which taps.
//
// A convolution maps an *image* to *features*. A transposed convolution, like an input gradient,
// goes the other way. Padding is never stored or multiplied: pixels are grouped by their taps.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "runtime/kernels/kernels.h"
#include "runtime/routine.h"
#include "runtime/work.h"

namespace graphopt::runtime {

enum class Direction : uint8_t { ToFeatures, ToImage };

// Feature position f reads image position f * stride + tap * dilation - padding.
struct Axis {
  int64_t image = 1;
  int64_t features = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;
  int64_t image_step = 0;  // in elements, like the next two
  int64_t feature_step = 0;
  int64_t weight_step = 0;

  [[nodiscard]] int64_t reach(int64_t tap) const { return (tap * dilation) - padding; }
  // The feature positions at which a tap lies inside the image.
  [[nodiscard]] Interval inside(int64_t tap) const;
};

// One side's channels within a group.
struct Channels {
  int64_t count = 0;
  int64_t weight_step = 0;
};

struct Geometry {
  Geometry(const Routines::Window& window, const Operand& image, const Operand& weight,
           const Operand& features);

  int64_t batch;
  int64_t groups;
  Channels image_channels;
  Channels feature_channels;
  int64_t rank;              // of spatial dims
  std::array<Axis, 3> axes;  // with leading ones of size 1 below rank 3

  [[nodiscard]] Channels source_channels(Direction direction) const {
    return direction == Direction::ToFeatures ? image_channels : feature_channels;
  }
  [[nodiscard]] Channels target_channels(Direction direction) const {
    return direction == Direction::ToFeatures ? feature_channels : image_channels;
  }
  [[nodiscard]] int64_t weight_group_step() const {
    return feature_channels.count * feature_channels.weight_step;
  }
  [[nodiscard]] int64_t image_batch_step() const { return axes[0].image * axes[0].image_step; }
  [[nodiscard]] int64_t feature_batch_step() const {
    return axes[0].features * axes[0].feature_step;
  }
  [[nodiscard]] int64_t feature_pixels() const {
    return batch * axes[0].features * axes[1].features * axes[2].features;
  }
  [[nodiscard]] int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  // Where each tap lies in the weight.
  [[nodiscard]] std::vector<int64_t> tap_offsets() const;

  [[nodiscard]] bool is_pointwise() const;
  [[nodiscard]] bool is_depthwise() const {
    return image_channels.count == 1 && feature_channels.count == 1;
  }
  // In the unit of `useful_threads`.
  [[nodiscard]] double work() const;
};

// A box of target pixels that all have the same taps.
struct Region {
  struct Extent {
    int64_t count = 0;
    int64_t source_step = 0;
    int64_t target_step = 0;
  };
  std::array<Extent, 4> extents;  // the batch, then the axes
  int64_t first_target = 0;
  std::vector<Tap> taps;

  [[nodiscard]] int64_t size() const {
    return extents[0].count * extents[1].count * extents[2].count * extents[3].count;
  }
  // Writes the offsets of some pixels. A tap reads at its own offset plus the pixel's in `sources`.
  void locate(Interval pixels, int64_t* sources, int64_t* targets) const;
};

// Every target pixel is in exactly one.
std::vector<Region> find_regions(const Geometry& geometry, Direction direction);

// Calls body(count, sources, targets) on the offsets of a few pixels at a time, until one of
// `parts` shares of the region is covered.
template <int64_t Limit, typename Body>
void for_each_pixel_block(const Region& region, int64_t part, int64_t parts, const Body& body) {
  std::array<int64_t, Limit> sources;
  std::array<int64_t, Limit> targets;
  const Interval mine = share(region.size(), part, parts);
  for (int64_t first = mine.begin; first < mine.end; first += Limit) {
    const Interval pixels = block_at(first, Limit, mine);
    region.locate(pixels, sources.data(), targets.data());
    body(pixels.size(), sources.data(), targets.data());
  }
}

// Taps that lie inside the image over the same box of feature pixels.
struct TapGroup {
  std::array<Interval, 3> box;
  std::vector<Tap> taps;
};

// Every tap is in exactly one.
std::vector<TapGroup> find_tap_groups(const Geometry& geometry);

}  // namespace graphopt::runtime
