// Depthwise convolution, with a channel in each lane.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {

// Their weights or sums stay in registers across the pixels.
constexpr int taps_at_once = 9;

// Calls body(channel, access) for each vector of channels. Only the last access can be partial.
template <typename T, typename Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t channels, const Body& body) {
  int64_t channel = 0;
  for (; channel + lanes<T> <= channels; channel += lanes<T>) body(channel, AllLanes<T>{});
  if (channel < channels) body(channel, FirstLanes<T>(channels - channel));
}

template <typename T, int Count>
[[gnu::always_inline]] inline void find_taps(const T* source, const Tap* taps,
                                             const T* (&found)[Count]) {
  GRAPHOPT_UNROLL
  for (int t = 0; t < Count; ++t) {
    found[t] = source + taps[t].source;
    keep_in_register(found[t]);
  }
}

// out = the taps' terms + the bias, or + out if it `Continues` a sum.
template <typename T, int Count, bool Continues>
void convolve_taps(const DepthwisePixels<T>& pixels, const Tap* taps, const T* weights,
                   const T* bias, T* out) {
  const int64_t* const sources = pixels.sources;
  const int64_t* const targets = pixels.targets;
  const int64_t count = pixels.count;
  for_each_vector<T>(pixels.channels, [&](int64_t channel, auto access) {
    pixels.source_prefetch->advance();
    pixels.target_prefetch->advance();
    const T* inputs[Count];
    find_taps(pixels.source + channel, taps, inputs);
    Vector<T> factors[Count];
    GRAPHOPT_UNROLL
    for (int t = 0; t < Count; ++t) {
      factors[t] = load(weights + (taps[t].index * pixels.weight_stride) + channel);
    }
    const Vector<T> start = bias != nullptr ? access.load(bias + channel) : Vector<T>{};
    T* const results = out + channel;
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      const int64_t at = sources[pixel];
      T* result = results + targets[pixel];
      Vector<T> sum = Continues ? access.load(result) : start;
      GRAPHOPT_UNROLL
      for (int t = 0; t < Count; ++t) sum += factors[t] * access.load(inputs[t] + at);
      access.store(result, sum);
    }
  });
}

template <typename T>
void convolve(const DepthwisePixels<T>& pixels, const T* weights, const T* bias, T* out) {
  if (pixels.tap_count == 0) {
    for (int64_t pixel = 0; pixel < pixels.count; ++pixel) {
      for_each_vector<T>(pixels.channels, [&](int64_t channel, auto access) {
        access.store(out + pixels.targets[pixel] + channel,
                     bias != nullptr ? access.load(bias + channel) : Vector<T>{});
      });
    }
    return;
  }
  // The odd taps go first, so that only full groups continue a sum.
  const int64_t odd = ((pixels.tap_count - 1) % taps_at_once) + 1;
  with_constant<taps_at_once>(odd, [&]<int Count>() {
    convolve_taps<T, Count, false>(pixels, pixels.taps, weights, bias, out);
  });
  for (int64_t first = odd; first < pixels.tap_count; first += taps_at_once) {
    convolve_taps<T, taps_at_once, true>(pixels, pixels.taps + first, weights, nullptr, out);
  }
}

template <typename T, int Count>
void accumulate_taps(const DepthwisePixels<T>& pixels, const Tap* taps, const T* grad_out,
                     T* grad_weights) {
  for_each_vector<T>(pixels.channels, [&](int64_t channel, auto access) {
    pixels.source_prefetch->advance();
    pixels.target_prefetch->advance();
    const T* inputs[Count];
    find_taps(pixels.source + channel, taps, inputs);
    Vector<T> sums[Count] = {};
    for (int64_t pixel = 0; pixel < pixels.count; ++pixel) {
      const int64_t at = pixels.sources[pixel];
      const Vector<T> gradient = access.load(grad_out + pixels.targets[pixel] + channel);
      GRAPHOPT_UNROLL
      for (int t = 0; t < Count; ++t) sums[t] += gradient * access.load(inputs[t] + at);
    }
    GRAPHOPT_UNROLL
    for (int t = 0; t < Count; ++t) {
      T* total = grad_weights + (taps[t].index * pixels.weight_stride) + channel;
      store(total, load(total) + sums[t]);
    }
  });
}

template <typename T>
void accumulate_gradient(const DepthwisePixels<T>& pixels, const T* grad_out, T* grad_weights) {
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
