#include "runtime/convolution/geometry.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace graphopt::runtime {
namespace {

// The i in [0, count) for which first + i * step is in [0, limit).
Interval within(int64_t first, int64_t step, int64_t count, int64_t limit) {
  const auto first_reaching = [&](int64_t bound) {
    return std::min(count, ceil_div(std::max<int64_t>(bound - first, 0), step));
  };
  return {first_reaching(0), first_reaching(limit)};
}

// Along one axis, evenly spaced target positions that have the same taps.
struct Stretch {
  Region::Extent extent;
  int64_t first_target = 0;
  std::vector<Tap> taps;
};

// Target position first_target + i * target_step reads tap.source + i * source_step. Positions
// become offsets through the pitches.
struct Progression {
  int64_t count;
  int64_t first_target;
  int64_t target_step;
  int64_t target_pitch;
  int64_t source_step;
  int64_t source_pitch;
  int64_t source_size;
  std::vector<Tap> taps;

  [[nodiscard]] Interval inside(const Tap& tap) const {
    return within(tap.source, source_step, count, source_size);
  }

  // Cuts wherever a tap enters or leaves the source.
  void cut_into(std::vector<Stretch>& stretches) const {
    std::vector<int64_t> cuts{0, count};
    for (const Tap& tap : taps) cuts.insert(cuts.end(), {inside(tap).begin, inside(tap).end});
    std::ranges::sort(cuts);
    for (size_t cut = 1; cut < cuts.size(); ++cut) {
      const Interval piece{cuts[cut - 1], cuts[cut]};
      if (piece.empty()) continue;
      Stretch stretch{{piece.size(), source_step * source_pitch, target_step * target_pitch},
                      (first_target + (piece.begin * target_step)) * target_pitch};
      for (const Tap& tap : taps) {
        if (inside(tap).begin > piece.begin || inside(tap).end < piece.end) continue;
        stretch.taps.push_back(
            {tap.index, (tap.source + (piece.begin * source_step)) * source_pitch});
      }
      stretches.push_back(std::move(stretch));
    }
  }
};

std::vector<Stretch> feature_stretches(const Axis& axis) {
  Progression all{.count = axis.features,
                  .first_target = 0,
                  .target_step = 1,
                  .target_pitch = axis.feature_step,
                  .source_step = axis.stride,
                  .source_pitch = axis.image_step,
                  .source_size = axis.image};
  for (int64_t tap = 0; tap < axis.taps; ++tap) all.taps.push_back({tap, axis.reach(tap)});
  std::vector<Stretch> stretches;
  all.cut_into(stretches);
  return stretches;
}

// A tap touches only the image positions of one phase of the stride.
std::vector<Stretch> image_stretches(const Axis& axis) {
  std::vector<Stretch> stretches;
  for (int64_t phase = 0; phase < std::min(axis.stride, axis.image); ++phase) {
    Progression positions{.count = ceil_div(axis.image - phase, axis.stride),
                          .first_target = phase,
                          .target_step = axis.stride,
                          .target_pitch = axis.image_step,
                          .source_step = 1,
                          .source_pitch = axis.feature_step,
                          .source_size = axis.features};
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t distance = phase - axis.reach(tap);
      if (distance % axis.stride == 0) positions.taps.push_back({tap, distance / axis.stride});
    }
    positions.cut_into(stretches);
  }
  return stretches;
}

// All pairs of a tap of the earlier axes and a tap of the next.
std::vector<Tap> combine_taps(const std::vector<Tap>& earlier, const std::vector<Tap>& next,
                              const Axis& axis) {
  std::vector<Tap> taps;
  for (const Tap& outer : earlier) {
    for (const Tap& inner : next) {
      taps.push_back({(outer.index * axis.taps) + inner.index, outer.source + inner.source});
    }
  }
  return taps;
}

}  // namespace

Interval Axis::inside(int64_t tap) const { return within(reach(tap), stride, features, image); }

Geometry::Geometry(const Routines::Window& window, const Operand& image, const Operand& weight,
                   const Operand& features)
    : batch(image.sizes.at(0)),
      groups(window.groups),
      image_channels{image.sizes.at(1) / groups, weight.strides.at(1)},
      feature_channels{features.sizes.at(1) / groups, weight.strides.at(0)},
      rank(std::ssize(image.sizes) - 2) {
  for (int64_t dim = 0; dim < rank; ++dim) {
    axes.at(3 - rank + dim) = {.image = image.sizes[2 + dim],
                               .features = features.sizes.at(2 + dim),
                               .taps = weight.sizes.at(2 + dim),
                               .stride = window.stride.at(dim),
                               .dilation = window.dilation.at(dim),
                               .padding = window.padding_before.at(dim),
                               .weight_step = weight.strides.at(2 + dim)};
  }
  int64_t image_step = image.sizes[1];
  int64_t feature_step = features.sizes[1];
  for (Axis& axis : std::views::reverse(axes)) {
    axis.image_step = std::exchange(image_step, image_step * axis.image);
    axis.feature_step = std::exchange(feature_step, feature_step * axis.features);
  }
}

std::vector<int64_t> Geometry::tap_offsets() const {
  std::vector<int64_t> offsets{0};
  for (const Axis& axis : axes) {
    for (const int64_t outer : std::exchange(offsets, {})) {
      for (int64_t tap = 0; tap < axis.taps; ++tap) {
        offsets.push_back(outer + (tap * axis.weight_step));
      }
    }
  }
  return offsets;
}

bool Geometry::is_pointwise() const {
  return groups == 1 && std::ranges::all_of(axes, [](const Axis& axis) {
           return axis.taps == 1 && axis.stride == 1 && axis.padding == 0 &&
                  axis.image == axis.features;
         });
}

double Geometry::work() const {
  const int64_t weights = groups * feature_channels.count * image_channels.count * taps();
  const int64_t moved = weights + (batch * (image_batch_step() + feature_batch_step()));
  return (static_cast<double>(weights) * static_cast<double>(feature_pixels())) +
         static_cast<double>(moved * move_cost);
}

void Region::locate(Interval pixels, int64_t* sources, int64_t* targets) const {
  std::array<int64_t, 4> position{};
  int64_t source = 0;
  int64_t target = first_target;
  const auto move = [&](size_t dim, int64_t distance) {
    position[dim] += distance;
    source += distance * extents[dim].source_step;
    target += distance * extents[dim].target_step;
  };
  int64_t rest = pixels.begin;
  for (size_t dim = extents.size(); dim-- > 0; rest /= extents[dim].count) {
    move(dim, rest % extents[dim].count);
  }

  const Extent line = extents[3];
  for (int64_t left = pixels.size(); left > 0;) {
    const int64_t length = std::min(left, line.count - position[3]);
    for (int64_t i = 0; i < length; ++i) {
      *sources++ = source + (i * line.source_step);
      *targets++ = target + (i * line.target_step);
    }
    left -= length;
    move(3, length);
    for (size_t dim = 3; dim > 0 && position[dim] == extents[dim].count; --dim) {
      move(dim, -extents[dim].count);
      move(dim - 1, 1);
    }
  }
}

std::vector<Region> find_regions(const Geometry& geometry, Direction direction) {
  const bool to_features = direction == Direction::ToFeatures;
  Region::Extent batch{geometry.batch, geometry.image_batch_step(), geometry.feature_batch_step()};
  if (!to_features) std::swap(batch.source_step, batch.target_step);

  std::vector<Region> regions{{.extents = {batch}, .taps = {Tap{}}}};
  for (size_t dim = 0; dim < geometry.axes.size(); ++dim) {
    const Axis& axis = geometry.axes[dim];
    const std::vector<Stretch> stretches =
        to_features ? feature_stretches(axis) : image_stretches(axis);
    for (const Region& outer : std::exchange(regions, {})) {
      for (const Stretch& stretch : stretches) {
        regions.push_back({outer.extents, outer.first_target + stretch.first_target,
                           combine_taps(outer.taps, stretch.taps, axis)});
        regions.back().extents[dim + 1] = stretch.extent;
      }
    }
  }
  return regions;
}

std::vector<TapGroup> find_tap_groups(const Geometry& geometry) {
  std::vector<TapGroup> groups{{.taps = {Tap{}}}};
  for (size_t dim = 0; dim < geometry.axes.size(); ++dim) {
    const Axis& axis = geometry.axes[dim];
    for (const TapGroup& outer : std::exchange(groups, {})) {
      for (int64_t tap = 0; tap < axis.taps;) {
        const Interval inside = axis.inside(tap);
        std::vector<Tap> alike;
        for (; tap < axis.taps && axis.inside(tap) == inside; ++tap) {
          alike.push_back({tap, axis.reach(tap) * axis.image_step});
        }
        groups.push_back({outer.box, combine_taps(outer.taps, alike, axis)});
        groups.back().box[dim] = inside;
      }
    }
  }
  return groups;
}

}  // namespace graphopt::runtime
