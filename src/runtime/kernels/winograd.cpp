// The transforms of Winograd's F(2x2, 3x3), with a channel in each lane. Each applies a small
// matrix down the columns of a tile, then along its rows.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {

using Floats = Vector<float>;

template <int Size>
struct Line {
  Floats at[Size];
};

Line<4> encode_source(const Line<4>& line) {
  const auto& [a, b, c, d] = line.at;
  return {a - c, b + c, c - b, b - d};
}

Line<4> encode_weights(const Line<3>& line) {
  const auto& [a, b, c] = line.at;
  return {a, (a + c + b) * 0.5F, (a + c - b) * 0.5F, c};
}

Line<2> decode_target(const Line<4>& line) {
  const auto& [a, b, c, d] = line.at;
  return {a + b + c, b - c - d};
}

// The last two are the transposes of the two before them.
Line<4> encode_target_gradient(const Line<2>& line) {
  const auto& [a, b] = line.at;
  return {a, a + b, a - b, -b};
}

Line<3> decode_weight_gradient(const Line<4>& line) {
  const auto& [a, b, c, d] = line.at;
  return {a + ((b + c) * 0.5F), (b - c) * 0.5F, d + ((b + c) * 0.5F)};
}

// Elements are numbered in row-major order.
template <int From, int To, Line<To> (*Transform)(const Line<From>&), typename Read, typename Write>
[[gnu::always_inline]] inline void transform_tile(const Read& read, const Write& write) {
  Line<From> rows[To];
  GRAPHOPT_UNROLL
  for (int x = 0; x < From; ++x) {
    Line<From> column;
    GRAPHOPT_UNROLL
    for (int y = 0; y < From; ++y) column.at[y] = read((y * From) + x);
    const Line<To> result = Transform(column);
    GRAPHOPT_UNROLL
    for (int y = 0; y < To; ++y) rows[y].at[x] = result.at[y];
  }
  GRAPHOPT_UNROLL
  for (int y = 0; y < To; ++y) {
    const Line<To> result = Transform(rows[y]);
    GRAPHOPT_UNROLL
    for (int x = 0; x < To; ++x) write((y * To) + x, result.at[x]);
  }
}

template <int Size, Line<4> (*Transform)(const Line<Size>&)>
[[gnu::flatten]] void encode(const float* const* pixels, WinogradTiles tiles) {
  for (int64_t tile = 0; tile < tiles.count; ++tile, pixels += Size * Size) {
    for (int64_t channel = 0; channel < tiles.channels; channel += lanes<float>) {
      float* first = tiles.data + (tile * tiles.tile_stride) + channel;
      transform_tile<Size, 4, Transform>(
          [&](int pixel) { return load(pixels[pixel] + channel); },
          [&](int plane, Floats value) { store(first + (plane * tiles.plane_stride), value); });
    }
  }
}

template <int Size, Line<Size> (*Transform)(const Line<4>&)>
[[gnu::flatten]] bool decode(WinogradTiles tiles, const float* bias, float* const* pixels) {
  Floats poison{};  // stays zero while all is finite
  for (int64_t tile = 0; tile < tiles.count; ++tile, pixels += Size * Size) {
    for (int64_t channel = 0; channel < tiles.channels; channel += lanes<float>) {
      const float* first = tiles.data + (tile * tiles.tile_stride) + channel;
      const Floats start = bias != nullptr ? load(bias + channel) : Floats{};
      transform_tile<4, Size, Transform>(
          [&](int plane) { return load(first + (plane * tiles.plane_stride)); },
          [&](int pixel, Floats value) {
            if (pixels[pixel] == nullptr) return;
            store(pixels[pixel] + channel, value + start);
            poison += value * 0;
          });
    }
  }
  return sum_lanes<float>(poison) == 0;
}

}  // namespace

template <>
WinogradKernels kernels_for<WinogradKernels, compiled_isa>() {
  return {encode<4, encode_source>, encode<3, encode_weights>, encode<2, encode_target_gradient>,
          decode<2, decode_target>, decode<3, decode_weight_gradient>};
}

}  // namespace graphopt::runtime
