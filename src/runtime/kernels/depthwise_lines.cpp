// Depthwise convolution along a line of pixels, with a channel in each lane. A block of
// neighbouring results stays in registers, so that each load serves all the taps that meet it.
#include "runtime/kernels/elements.h"

namespace graphopt::runtime {
namespace {

constexpr int64_t width = lanes<float>;

// Some pixels of a line, of which those in [first, end) exist.
struct Span {
  const char* origin;
  int64_t pixel_bytes;
  int64_t first;
  int64_t end;
};

// Calls body(place, pixel) for each of the first `Count` pixels that exists.
template <Element Type, int Count, bool IsWhole, typename Body>
[[gnu::always_inline]] inline void for_each_pixel(Span span, int64_t channels, const Body& body) {
  const char* at = span.origin;
#pragma GCC unroll 32
  for (int place = 0; place < Count; ++place, at += span.pixel_bytes) {
    keep_in_register(at);
    if (IsWhole || (place >= span.first && place < span.end))
      body(place, load_as_floats<Type>(at, channels));
  }
}

// Feature pixel f meets image pixel f * Stride + tap - padding.
template <Element Type, int Taps, int Stride, bool ToImage>
struct Window {
  // Seven suits the usual widths of images. Towards the image, a block must hold whole strides.
  static constexpr int targets = ToImage && Stride == 2 ? 8 : 7;
  static constexpr int lead = ToImage ? (Taps - 1) / Stride : 0;
  static constexpr int sources =
      ToImage ? lead + ((targets - 1) / Stride) + 1 : ((targets - 1) * Stride) + Taps;

  // The place in its block of the target that a source meets at a tap; it may lie outside.
  static constexpr int target_of(int source, int tap) {
    if (ToImage) return ((source - lead) * Stride) + tap;
    return (source - tap) % Stride == 0 ? (source - tap) / Stride : -1;
  }

  // Calls body.operator()<is_whole>(source, target, channel, count) for each block and each vector
  // of channels. The source's origin lacks its row's offset.
  template <typename Body>
  [[gnu::always_inline]] static void for_each_block(const DepthwiseLine& line, const Body& body) {
    const int64_t pixel_bytes = line.channels * bytes_of(Type);
    for (int64_t target = ToImage ? -(line.padding % Stride) : 0; target < line.target_pixels;
         target += targets) {
      const int64_t source =
          ToImage ? ((target + line.padding) / Stride) - lead : (target * Stride) - line.padding;
      const bool is_whole = source >= 0 && source + sources <= line.source_pixels && target >= 0 &&
                            target + targets <= line.target_pixels;
      in_steps<width>(line.channels, [&](int64_t channel, int64_t count) {
        line.prefetch->advance();
        const int64_t offset = channel * bytes_of(Type);
        const Span from{line.source + (source * pixel_bytes) + offset, pixel_bytes, -source,
                        line.source_pixels - source};
        const Span to{line.target + (target * pixel_bytes) + offset, pixel_bytes, -target,
                      line.target_pixels - target};
        if (is_whole && count == width)
          return body.template operator()<true>(from, to, channel, width);
        body.template operator()<false>(from, to, channel, count);
      });
    }
  }

  static Span in_row(Span span, const Tap& row) {
    span.origin += row.source * bytes_of(Type);
    return span;
  }

  [[gnu::flatten]] static void convolve(const DepthwiseLine& given) {
    const DepthwiseLine line = given;
    for_each_block(line, [&]<bool IsWhole>(Span from, Span to, int64_t channel, int64_t count) {
      Floats sums[targets];
      GRAPHOPT_UNROLL
      for (Floats& sum : sums) sum = load(line.bias + channel);
      for (const Tap* row = line.rows; row != line.rows + line.row_count; ++row) {
        Floats weights[Taps];
        GRAPHOPT_UNROLL
        for (int tap = 0; tap < Taps; ++tap)
          weights[tap] = load(line.weights + ((row->index + tap) * line.weight_stride) + channel);
        for_each_pixel<Type, sources, IsWhole>(in_row(from, *row), count, [&](int place, Floats x) {
          GRAPHOPT_UNROLL
          for (int tap = 0; tap < Taps; ++tap) {
            const int target = target_of(place, tap);
            if (target >= 0 && target < targets) sums[target] += weights[tap] * x;
          }
        });
      }
      char* at = const_cast<char*>(to.origin);
      GRAPHOPT_UNROLL
      for (int place = 0; place < targets; ++place, at += to.pixel_bytes) {
        if (IsWhole || (place >= to.first && place < to.end))
          store_floats_as<Type>(at, sums[place], count);
      }
    });
  }

  [[gnu::flatten]] static void correlate(const DepthwiseLine& given) {
    const DepthwiseLine line = given;
    for_each_block(line, [&]<bool IsWhole>(Span from, Span to, int64_t channel, int64_t count) {
      Floats gradients[targets] = {};
      for_each_pixel<Type, targets, IsWhole>(to, count,
                                             [&](int place, Floats x) { gradients[place] = x; });
      for (const Tap* row = line.rows; row != line.rows + line.row_count; ++row) {
        Floats sums[Taps] = {};
        for_each_pixel<Type, sources, IsWhole>(in_row(from, *row), count, [&](int place, Floats x) {
          GRAPHOPT_UNROLL
          for (int tap = 0; tap < Taps; ++tap) {
            const int target = target_of(place, tap);
            if (target >= 0 && target < targets && (IsWhole || target < to.end))
              sums[tap] += gradients[target] * x;
          }
        });
        GRAPHOPT_UNROLL
        for (int tap = 0; tap < Taps; ++tap) {
          float* total = line.weights + ((row->index + tap) * line.weight_stride) + channel;
          store(total, load(total) + sums[tap]);
        }
      }
    });
  }
};

template <Element Type, int Taps, int Stride>
constexpr DepthwiseLineKernels::Set set{Window<Type, Taps, Stride, false>::convolve,
                                        Window<Type, Taps, Stride, true>::convolve,
                                        Window<Type, Taps, Stride, false>::correlate};

template <Element Type>
DepthwiseLineKernels::Set find_in(int64_t taps, int64_t stride) {
  if (stride > 2) return {};
  if (taps == 3) return stride == 1 ? set<Type, 3, 1> : set<Type, 3, 2>;
  if (taps == 5) return stride == 1 ? set<Type, 5, 1> : set<Type, 5, 2>;
  return taps == 7 && stride == 1 ? set<Type, 7, 1> : DepthwiseLineKernels::Set{};
}

DepthwiseLineKernels::Set find(Element type, int64_t taps, int64_t stride) {
  return type == Element::F32 ? find_in<Element::F32>(taps, stride)
                              : find_in<Element::Bf16>(taps, stride);
}

}  // namespace

template <>
DepthwiseLineKernels kernels_for<DepthwiseLineKernels, compiled_isa>() {
  return {find};
}

}  // namespace graphopt::runtime
