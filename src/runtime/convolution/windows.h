// Where the tiles of Winograd's algorithm lie in a two-dimensional convolution without groups.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/convolution/geometry.h"
#include "runtime/support/matrix.h"

namespace graphopt::runtime {

// One side of the convolution, seen as square windows two pixels apart.
class Windows {
 public:
  Windows(const Geometry& geometry, Direction direction, bool is_source)
      : channels_(is_source ? geometry.source_channels(direction).count
                            : geometry.target_channels(direction).count),
        batch_(geometry.batch),
        side_(is_source ? 4 : 2) {
    const bool to_features = direction == Direction::ToFeatures;
    for (size_t dim = 0; dim < 2; ++dim) {
      const Axis& axis = geometry.axes.at(dim + 1);
      const int64_t padding = to_features ? axis.padding : 2 - axis.padding;
      sizes_[dim] = is_source == to_features ? axis.image : axis.features;
      tiles_[dim] = ceil_div(to_features ? axis.features : axis.image, 2);
      origin_[dim] = is_source ? -padding : 0;
    }
  }

  [[nodiscard]] int64_t count() const { return batch_ * tiles_[0] * tiles_[1]; }

  // Writes the address of each pixel of some windows, or `outside`.
  template <typename T>
  void locate(T* tensor, Interval windows, T* outside, T** pixels) const {
    for (int64_t window = windows.begin; window < windows.end;) {
      const auto [image, top, first_left] = corner(window);
      const int64_t in_line = std::min(windows.end - window, tiles_[1] - (window % tiles_[1]));
      for (int64_t left = first_left; left < first_left + (2 * in_line); left += 2) {
        for (int64_t y = top; y < top + side_; ++y) {
          const int64_t width = y >= 0 && y < sizes_[0] ? sizes_[1] : 0;
          const int64_t line = ((image * sizes_[0]) + y) * sizes_[1];
          for (int64_t x = left; x < left + side_; ++x) {
            *pixels++ = x >= 0 && x < width ? tensor + ((line + x) * channels_) : outside;
          }
        }
      }
      window += in_line;
    }
  }

  // Calls body(pixels) for each stretch of a line that some of the target's windows cover.
  template <typename Body>
  void for_each_stretch(Interval windows, const Body& body) const {
    for (int64_t window = windows.begin; window < windows.end;) {
      const auto [image, top, left] = corner(window);
      const int64_t in_line = std::min(windows.end - window, tiles_[1] - (window % tiles_[1]));
      for (int64_t y = top; y < std::min(top + side_, sizes_[0]); ++y)
        body(block_at(left, 2 * in_line, {0, sizes_[1]}) + (((image * sizes_[0]) + y) * sizes_[1]));
      window += in_line;
    }
  }

  // Some channels of the lines that the windows touch. Without a pace yet.
  [[nodiscard]] Prefetch prefetch(const float* tensor, Interval windows, int64_t channels) const {
    if (windows.empty()) return {};
    const auto pixel = [&](int64_t window, int64_t below) {
      const auto [image, top, left] = corner(window);
      return ((image * sizes_[0]) + std::clamp<int64_t>(top + below, 0, sizes_[0])) * sizes_[1];
    };
    const int64_t first = pixel(windows.begin, 0);
    const int64_t count = std::min(pixel(windows.end - 1, side_) - first, 8 * windows.size());
    return prefetch_of<float>({tensor + (first * channels_), channels_}, count, channels);
  }

 private:
  [[nodiscard]] std::array<int64_t, 3> corner(int64_t window) const {
    const int64_t line = window / tiles_[1];
    return {line / tiles_[0], origin_[0] + (line % tiles_[0] * 2),
            origin_[1] + (window % tiles_[1] * 2)};
  }

  int64_t channels_;
  int64_t batch_;
  int64_t side_;
  std::array<int64_t, 2> sizes_{};
  std::array<int64_t, 2> tiles_{};
  std::array<int64_t, 2> origin_{};
};

}  // namespace graphopt::runtime
