// Depthwise convolution, with a channel in each lane.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {

constexpr int pixels_at_once = 8;
constexpr int taps_at_once = 9;

template <typename T, int Count>
void convolve_pixels(const DepthwisePixels<T>& pixels, int64_t first, Rows<const T> weights,
                     const T* bias, Rows<T> out) {
  const T* sources[Count];
  T* targets[Count];
  GRAPHOPT_UNROLL
  for (int p = 0; p < Count; ++p) {
    sources[p] = pixels.source[first + p];
    targets[p] = out[first + p];
  }
  const Tap* const taps_end = pixels.taps + pixels.tap_count;
  for (int64_t channel = 0; channel < pixels.channels; channel += lanes<T>) {
    const FirstLanes<T> part(pixels.channels - channel);
    const Vector<T> start = bias != nullptr ? part.load(bias + channel) : Vector<T>{};
    Vector<T> sums[Count];
    GRAPHOPT_UNROLL
    for (int p = 0; p < Count; ++p) sums[p] = start;
    for (const Tap* tap = pixels.taps; tap != taps_end; ++tap) {
      const Vector<T> weight = load(weights[tap->index] + channel);
      const int64_t at = tap->source + channel;
      GRAPHOPT_UNROLL
      for (int p = 0; p < Count; ++p) sums[p] += weight * part.load(sources[p] + at);
    }
    GRAPHOPT_UNROLL
    for (int p = 0; p < Count; ++p) part.store(targets[p] + channel, sums[p]);
  }
}

template <typename T>
void convolve(const DepthwisePixels<T>& pixels, Rows<const T> weights, const T* bias, Rows<T> out) {
  for (int64_t first = 0; first < pixels.count; first += pixels_at_once) {
    with_constant<pixels_at_once>(pixels.count - first, [&]<int Count>() {
      convolve_pixels<T, Count>(pixels, first, weights, bias, out);
    });
  }
}

template <typename T, int Count>
void accumulate_taps(const DepthwisePixels<T>& pixels, const Tap* taps, Rows<const T> grad_out,
                     Rows<T> grad_weights) {
  for (int64_t channel = 0; channel < pixels.channels; channel += lanes<T>) {
    const FirstLanes<T> part(pixels.channels - channel);
    Vector<T> sums[Count] = {};
    for (int64_t pixel = 0; pixel < pixels.count; ++pixel) {
      const Vector<T> gradient = part.load(grad_out[pixel] + channel);
      const T* source = pixels.source[pixel] + channel;
      GRAPHOPT_UNROLL
      for (int t = 0; t < Count; ++t) sums[t] += gradient * part.load(source + taps[t].source);
    }
    GRAPHOPT_UNROLL
    for (int t = 0; t < Count; ++t) {
      T* total = grad_weights[taps[t].index] + channel;
      store(total, load(total) + sums[t]);
    }
  }
}

template <typename T>
void accumulate_gradient(const DepthwisePixels<T>& pixels, Rows<const T> grad_out,
                         Rows<T> grad_weights) {
  for (int64_t first = 0; first < pixels.tap_count; first += taps_at_once) {
    with_constant<taps_at_once>(pixels.tap_count - first, [&]<int Count>() {
      accumulate_taps<T, Count>(pixels, pixels.taps + first, grad_out, grad_weights);
    });
  }
}

}  // namespace

template <>
DepthwiseKernels<float> kernels_for<DepthwiseKernels<float>, compiled_isa>() {
  return {convolve<float>, accumulate_gradient<float>};
}

template <>
DepthwiseKernels<double> kernels_for<DepthwiseKernels<double>, compiled_isa>() {
  return {convolve<double>, accumulate_gradient<double>};
}

}  // namespace graphopt::runtime
