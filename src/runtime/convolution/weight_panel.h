// A block of weights as the product kernel sees it: a row for each tap and channel of one side,
// and a column for each channel of the other.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "runtime/convolution/geometry.h"
#include "runtime/support/matrix.h"

namespace graphopt::runtime {

template <typename T>
class WeightPanel {
 public:
  // Holds up to `depth` of the `rows` channels and `width` of the `columns` channels.
  WeightPanel(const Geometry& geometry, Channels rows, int64_t depth, Channels columns,
              int64_t width)
      : tap_offsets_(geometry.tap_offsets()),
        row_step_(rows.weight_step),
        column_step_(columns.weight_step),
        width_(width),
        // A spare row keeps the taps of one channel out of a single cache set.
        tap_pitch_((depth % 16 == 0 ? depth + 1 : depth) * width) {
    bool contiguous_taps = taps() > 1;
    for (int64_t tap = 0; tap < taps(); ++tap) contiguous_taps &= tap_offsets_[tap] == tap;
    if (contiguous_taps && row_step_ == taps()) {
      order_ = Order::RowsThenTaps;
      for (int64_t row = 0; row < depth; ++row) {
        for (int64_t tap = 0; tap < taps(); ++tap) interleaved_.push_back(offset(tap, row));
      }
    } else if (contiguous_taps && column_step_ == taps()) {
      order_ = Order::ColumnsThenTaps;
    }
  }

  [[nodiscard]] int64_t size() const { return taps() * tap_pitch_; }
  [[nodiscard]] int64_t width() const { return width_; }
  [[nodiscard]] const std::vector<int64_t>& tap_offsets() const { return tap_offsets_; }
  [[nodiscard]] int64_t offset(int64_t tap, int64_t row) const {
    return (tap * tap_pitch_) + (row * width_);
  }

  void pack(const MatrixKernels<T>& kernels, const T* weight, Interval rows, Interval columns,
            T* panel) const {
    const Matrix<const T> first = corner(weight, rows, columns);
    if (order_ == Order::RowsThenTaps) {
      kernels.transpose({first.data, column_step_}, {panel, 0, interleaved_.data()}, columns.size(),
                        rows.size() * taps(), Padding::Zeros);
    } else if (order_ == Order::ColumnsThenTaps) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        kernels.transpose({first.from(row, 0).data, taps()}, {panel + offset(0, row), tap_pitch_},
                          columns.size(), taps(), Padding::Zeros);
      }
    } else {
      for (int64_t tap = 0; tap < taps(); ++tap) {
        gather<T>(kernels, corner(weight + tap_offsets_[tap], rows, columns),
                  {panel + offset(tap, 0), width_}, rows.size(), columns.size(), Padding::Zeros);
      }
    }
  }

  void unpack(const MatrixKernels<T>& kernels, const T* panel, Interval rows, Interval columns,
              T* weight) const {
    if (order_ == Order::RowsThenTaps) {
      kernels.transpose({panel, 0, interleaved_.data()},
                        {corner(weight, rows, columns).data, column_step_}, rows.size() * taps(),
                        columns.size(), Padding::None);
    } else {
      for (int64_t tap = 0; tap < taps(); ++tap) {
        scatter<T>(kernels, {panel + offset(tap, 0), width_},
                   corner(weight + tap_offsets_[tap], rows, columns), rows.size(), columns.size());
      }
    }
  }

  // Without a pace yet.
  [[nodiscard]] Prefetch prefetch(const T* weight, Interval rows, Interval columns) const {
    const Matrix<const T> first = corner(weight, rows, columns);
    if (order_ == Order::RowsThenTaps) {
      return prefetch_of<T>({first.data, column_step_}, columns.size(), rows.size() * taps());
    }
    if (order_ == Order::ColumnsThenTaps) {
      return prefetch_of<T>({first.data, row_step_}, rows.size(), columns.size() * taps());
    }
    return taps() == 1 ? prefetch_of(first, rows.size(), columns.size()) : Prefetch{};
  }

 private:
  // In PyTorch's default layout the taps are innermost, and whole vectors span several of them.
  enum class Order : uint8_t { RowsThenTaps, ColumnsThenTaps, Other };

  [[nodiscard]] int64_t taps() const { return std::ssize(tap_offsets_); }

  template <typename Element>
  Matrix<Element> corner(Element* weight, Interval rows, Interval columns) const {
    return Matrix<Element>{weight, row_step_, column_step_}.from(rows.begin, columns.begin);
  }

  std::vector<int64_t> tap_offsets_;
  int64_t row_step_;
  int64_t column_step_;
  int64_t width_;
  int64_t tap_pitch_;
  Order order_ = Order::Other;
  std::vector<int64_t> interleaved_;  // the panel's rows in the order of RowsThenTaps
};

// The width of the fewest equal panels that cover `columns`.
template <typename T>
int64_t even_panel_width(const MatrixKernels<T>& kernels, int64_t columns) {
  return even_block(columns, kernels.panel_width, kernels.lanes);
}

}  // namespace graphopt::runtime
