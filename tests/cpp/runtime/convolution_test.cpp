#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "harness.h"

namespace graphopt::runtime::testing {
namespace {

struct Dim {
  int64_t size;  // of the input
  int64_t taps;
  int64_t stride = 1;
  int64_t before = 0;
  int64_t after = 0;
  int64_t dilation = 1;
};

enum class Weights : uint8_t { Contiguous, ChannelsLast, Spaced };

struct Case {
  int64_t batch, inputs, outputs;
  std::vector<Dim> dims;
  int64_t groups = 1;
  bool transposed = false;
  DLDataType dtype = f32;
  Weights weights = Weights::Contiguous;
  bool has_bias = true;
  bool has_nonfinite = false;

  [[nodiscard]] int64_t out_size(const Dim& dim) const {
    const int64_t span = ((dim.taps - 1) * dim.dilation) + 1;
    return transposed ? ((dim.size - 1) * dim.stride) + span - dim.before - dim.after
                      : ((dim.size + dim.before + dim.after - span) / dim.stride) + 1;
  }
};

Sizes channels_last(const Sizes& sizes) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin() + 1, order.end(), 2);
  order.back() = 1;
  return strides_in_order(sizes, order);
}

// An input pixel, a tap and an output pixel that meet.
struct Term {
  int64_t input, tap, output;
};

std::vector<Term> terms_of(const Case& c) {
  std::vector<Term> terms{{0, 0, 0}};
  for (const Dim& dim : c.dims) {
    const int64_t out_size = c.out_size(dim);
    std::vector<Term> next;
    for (const Term& outer : terms) {
      for (int64_t at = 0; at < (c.transposed ? dim.size : out_size); ++at) {
        for (int64_t tap = 0; tap < dim.taps; ++tap) {
          const int64_t other = (at * dim.stride) + (tap * dim.dilation) - dim.before;
          if (other < 0 || other >= (c.transposed ? out_size : dim.size)) continue;
          next.push_back({(outer.input * dim.size) + (c.transposed ? at : other),
                          (outer.tap * dim.taps) + tap,
                          (outer.output * out_size) + (c.transposed ? other : at)});
        }
      }
    }
    terms = std::move(next);
  }
  return terms;
}

struct Tensors {
  Sizes input_sizes, weight_sizes, out_sizes;
  int64_t input_pixels = 1;
  int64_t taps = 1;
  int64_t out_pixels = 1;
  Tensor input, weight, bias, grad_out;

  explicit Tensors(const Case& c)
      : input_sizes{c.batch, c.inputs},
        weight_sizes(c.transposed ? Sizes{c.inputs, c.outputs / c.groups}
                                  : Sizes{c.outputs, c.inputs / c.groups}),
        out_sizes{c.batch, c.outputs} {
    for (const Dim& dim : c.dims) {
      input_pixels *= input_sizes.emplace_back(dim.size);
      taps *= weight_sizes.emplace_back(dim.taps);
      out_pixels *= out_sizes.emplace_back(c.out_size(dim));
    }
    Sizes strides =
        c.weights == Weights::ChannelsLast ? channels_last(weight_sizes) : contiguous(weight_sizes);
    if (c.weights == Weights::Spaced) {
      for (int64_t& stride : strides) stride *= 2;
    }
    input = {c.dtype, input_sizes, channels_last(input_sizes)};
    weight = {c.dtype, weight_sizes, strides};
    grad_out = {c.dtype, out_sizes, channels_last(out_sizes)};
    if (c.has_bias) bias = {c.dtype, {c.outputs}, {1}};
    if (c.has_nonfinite) {
      input.set(input_pixels / 2, std::nan(""));
      grad_out.set(out_pixels / 2, std::numeric_limits<double>::infinity());
    }
  }
};

struct Expected {
  std::vector<double> out, grad_input, grad_weight;
};

Expected reference(const Case& c, const Tensors& t) {
  const std::vector<double> input = t.input.values();
  const std::vector<double> weight = t.weight.values();
  const std::vector<double> bias = t.bias.values();
  const std::vector<double> grad_out = t.grad_out.values();
  Expected e{std::vector<double>(grad_out.size()), std::vector<double>(input.size()),
             std::vector<double>(weight.size())};
  for (int64_t at = 0; c.has_bias && at < std::ssize(e.out); ++at) {
    e.out[at] = bias[at / t.out_pixels % c.outputs];
  }
  const std::vector<Term> terms = terms_of(c);
  const int64_t inputs = c.inputs / c.groups;
  const int64_t outputs = c.outputs / c.groups;
  for (int64_t plane = 0; plane < c.batch * c.outputs; ++plane) {
    const int64_t o = plane % c.outputs;
    for (int64_t i = o / outputs * inputs; i < ((o / outputs) + 1) * inputs; ++i) {
      const int64_t x = ((plane / c.outputs * c.inputs) + i) * t.input_pixels;
      const int64_t w =
          (c.transposed ? (i * outputs) + (o % outputs) : (o * inputs) + (i % inputs)) * t.taps;
      const int64_t y = plane * t.out_pixels;
      for (const Term& term : terms) {
        e.out[y + term.output] += input[x + term.input] * weight[w + term.tap];
        e.grad_input[x + term.input] += grad_out[y + term.output] * weight[w + term.tap];
        e.grad_weight[w + term.tap] += grad_out[y + term.output] * input[x + term.input];
      }
    }
  }
  return e;
}

Tensor like(const Tensor& tensor) {
  return {tensor.operand().dtype, tensor.operand().sizes, tensor.operand().strides};
}

void check_convolution(const Case& c) {
  Described::Window window{.groups = c.groups, .is_transposed = c.transposed};
  for (const Dim& dim : c.dims) {
    window.stride.push_back(dim.stride);
    window.dilation.push_back(dim.dilation);
    window.padding_before.push_back(dim.before);
  }
  const Tensors t(c);
  const Expected e = reference(c, t);
  CAPTURE(t.input_sizes, t.weight_sizes, t.grad_out.operand().sizes, c.groups, c.transposed,
          window.stride, window.dilation, window.padding_before, name_of(c.dtype), c.weights);
  {
    INFO("forward");
    const Described::Convolution forward{t.input, t.weight, t.bias, like(t.grad_out), window};
    check({make_convolution, Encoded::of(forward), {e.out}, t.taps * c.inputs / c.groups});
  }
  {
    INFO("input gradient");
    const Described::ConvolutionInputGradient gradient{t.grad_out, t.weight, like(t.input), window};
    check({make_convolution_input_gradient,
           Encoded::of(gradient),
           {e.grad_input},
           t.taps * c.outputs / c.groups});
  }
  INFO("weight gradient");
  const Described::ConvolutionWeightGradient gradient{t.grad_out, t.input, like(t.weight), window};
  check({make_convolution_weight_gradient,
         Encoded::of(gradient),
         {e.grad_weight},
         c.batch * (c.transposed ? t.input_pixels : t.out_pixels)});
}

constexpr Dim same(int64_t size, int64_t taps, int64_t stride = 1) {
  return {size, taps, stride, taps / 2, taps / 2};
}

TEST_CASE("convolutions of random shapes") {
  std::minstd_rand generator;  // NOLINT(bugprone-random-generator-seed): repeatable
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(generator() % (high - low + 1));
  };
  const std::vector<DLDataType> dtypes{f32, f32, f64, bf16, f16};
  for (int trial = 0; trial < 120; ++trial) {
    const bool depthwise = trial % 4 == 0;
    const int64_t groups = depthwise ? between(1, 37) : between(1, 3);
    Case c{.batch = between(1, 3),
           .inputs = groups * (depthwise ? 1 : between(1, 19)),
           .outputs = groups * (depthwise ? 1 : between(1, 19)),
           .groups = groups,
           .transposed = between(0, 2) == 0,
           .dtype = dtypes[between(0, 4)],
           .weights = static_cast<Weights>(between(0, 2)),
           .has_bias = between(0, 1) == 0};
    for (const int64_t rank = between(1, 3); std::ssize(c.dims) < rank;) {
      const Dim dim{between(1, 12 / rank),
                    between(1, 4),
                    between(1, 3),
                    between(0, 3),
                    between(c.transposed ? -2 : 0, 3),
                    between(1, 2)};
      const bool fits = dim.size + dim.before + dim.after > (dim.taps - 1) * dim.dilation;
      if (c.transposed ? c.out_size(dim) > 0 : fits) c.dims.push_back(dim);
    }
    check_convolution(c);
  }
}

TEST_CASE("convolutions large enough for blocks and threads") {
  check_convolution({2, 170, 70, {same(4, 3), same(5, 3)}});
  check_convolution({3, 20, 24, {same(21, 3), same(19, 3)}});
  check_convolution({2, 3, 32, {same(30, 7, 2), same(33, 7, 2)}});
  check_convolution({2, 3, 80, {{32, 8, 8}, {32, 8, 8}}});
  check_convolution({2, 32, 160, {same(1300, 1, 2)}});
  check_convolution({2, 32, 48, {same(9, 4, 2), same(9, 4, 2)}, 2, true, f64});
  check_convolution({2, 40, 40, {same(50, 3), same(47, 3)}, 40});
  check_convolution({2, 64, 64, {same(25, 5, 2), same(25, 5, 2)}, 64});
  check_convolution({2, 64, 64, {same(12, 3), same(12, 3)}, 16});
  for (const DLDataType dtype : {bf16, f16}) {
    check_convolution({2, 32, 48, {same(11, 3), same(12, 3, 2)}, 1, false, dtype});
    check_convolution({2, 32, 48, {same(11, 3), same(12, 3, 2)}, 1, true, dtype});
    check_convolution({2, 40, 40, {same(20, 3, 2), same(31, 3)}, 40, false, dtype});
    check_convolution(
        {2, 18, 22, {same(5, 3), same(6, 3), same(7, 3)}, 2, false, dtype, Weights::Spaced});
  }
}

TEST_CASE("3x3 convolutions wide enough for Winograd's algorithm") {
  check_convolution({2, 32, 48, {same(14, 3), same(15, 3)}});
  check_convolution({1, 80, 144, {same(13, 3), same(12, 3)}, 1, false, f32, Weights::ChannelsLast});
  check_convolution(
      {2, 48, 32, {{17, 3, 1, 0, 3}, {20, 3, 1, 3, 1}}, 1, false, f16, Weights::Spaced});
  check_convolution({2, 32, 32, {{15, 3, 1, 0, 1}, {16, 3, 1, 2, -1}}, 1, true});
  check_convolution({.batch = 2,
                     .inputs = 32,
                     .outputs = 32,
                     .dims = {same(14, 3), same(13, 3)},
                     .has_nonfinite = true});
}

TEST_CASE("half-precision convolutions with padding that oneDNN is not trusted with") {
  check_convolution({1, 296, 64, {{27, 3, 3, 2, 0}}, 1, false, bf16});
  check_convolution({16, 144, 128, {{1, 4, 2, 1, 2}}, 2, false, bf16});
}

TEST_CASE("depthwise convolutions with the usual windows") {
  for (const DLDataType dtype : {f32, bf16}) {
    for (const auto& [taps, stride] : {std::pair(3, 1), {3, 2}, {5, 1}, {5, 2}, {7, 1}}) {
      for (const int64_t before : {0, 1, taps / 2, taps + 1}) {
        check_convolution({2,
                           19,
                           19,
                           {{5, 3, 2, 1, 3, 2}, {23, taps, stride, before, taps / 2}},
                           19,
                           false,
                           dtype});
      }
      check_convolution({1, 32, 32, {{2, taps, stride, taps / 2, taps / 2}}, 32, false, dtype});
      check_convolution({1, 5, 5, {{9, taps, stride, 1, 1}}, 5, true, dtype});
    }
  }
}

TEST_CASE("pointwise convolutions") {
  for (const DLDataType dtype : {f32, bf16}) {
    for (const Weights weights : {Weights::Contiguous, Weights::Spaced}) {
      for (const bool transposed : {false, true}) {
        check_convolution({2, 24, 35, {{15, 1}, {23, 1}}, 1, transposed, dtype, weights});
        check_convolution({2, 1, 5, {{7, 1}}, 1, transposed, dtype, weights});
        check_convolution({2, 5, 1, {{7, 1}}, 1, transposed, dtype, weights, false});
      }
    }
  }
}

TEST_CASE("empty convolutions") {
  for (const DLDataType dtype : {f32, bf16}) {
    for (const int64_t taps : {1, 3}) {
      const std::vector<Dim> dims{same(5, taps), same(4, taps)};
      check_convolution({0, 4, 6, dims, 1, false, dtype});
      check_convolution({0, 4, 4, dims, 4, true, dtype});
      check_convolution({2, 0, 6, dims, 1, false, dtype});
      check_convolution({2, 4, 0, dims, 1, false, dtype});
    }
    check_convolution({2, 4, 6, {{0, 3, 1, 2, 2}}, 1, false, dtype});
  }
}

TEST_CASE("a convolution spreads NaN and infinity only where they belong") {
  for (const int64_t groups : {1, 18}) {
    check_convolution({.batch = 2,
                       .inputs = 18,
                       .outputs = 18,
                       .dims = {same(7, 3), same(7, 3, 2)},
                       .groups = groups,
                       .has_nonfinite = true});
  }
}

}  // namespace
}  // namespace graphopt::runtime::testing
