// Acme's kernels, which double a channels-last image and sum its gradient back.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <functional>

namespace {

using Scale = std::optional<double>;

std::atomic<int64_t> call_count;

void check(const at::Tensor& image) {
  TORCH_CHECK(image.is_contiguous(at::MemoryFormat::ChannelsLast), "acme needs channels last");
  ++call_count;
}

at::Tensor new_image(const at::Tensor& like, int64_t height, int64_t width) {
  const int64_t channels = like.size(1);
  return like.new_empty_strided({like.size(0), channels, height, width},
                                {height * width * channels, 1, width * channels, channels});
}

// Visits the offset of each pixel of `large`, with that of its pixel in an image of half the size.
template <class Visitor>
void for_each_pixel(const at::Tensor& large, const Visitor& visitor) {
  const int64_t channels = large.size(1);
  const int64_t width = large.size(3);
  for (int64_t row = 0; row < large.size(0) * large.size(2); ++row) {
    for (int64_t column = 0; column < width; ++column) {
      visitor((row * width + column) * channels, (row / 2 * (width / 2) + column / 2) * channels);
    }
  }
}

at::Tensor upsample(const at::Tensor& image, at::IntArrayRef size, Scale /*h*/, Scale /*w*/) {
  check(image);
  at::Tensor result = new_image(image, size[0], size[1]);
  const float* from = image.const_data_ptr<float>();
  float* to = result.data_ptr<float>();
  for_each_pixel(result, [&](int64_t large, int64_t small) {
    std::copy_n(from + small, image.size(1), to + large);
  });
  return result;
}

at::Tensor upsample_backward(const at::Tensor& gradient, at::IntArrayRef /*size*/,
                             at::IntArrayRef input_size, Scale /*h*/, Scale /*w*/) {
  check(gradient);
  at::Tensor result = new_image(gradient, input_size[2], input_size[3]).zero_();
  const float* from = gradient.const_data_ptr<float>();
  float* to = result.data_ptr<float>();
  for_each_pixel(gradient, [&](int64_t large, int64_t small) {
    std::transform(from + large, from + large + gradient.size(1), to + small, to + small,
                   std::plus());
  });
  return result;
}

}  // namespace

// Each takes the arguments of the ATen op that it stands for.
TORCH_LIBRARY(acme, library) {
  library.def(
      "upsample(Tensor self, int[2] output_size, float? scales_h, float? scales_w) -> Tensor",
      upsample);
  library.def(
      "upsample_backward(Tensor grad_output, int[2] output_size, int[4] input_size, "
      "float? scales_h, float? scales_w) -> Tensor",
      upsample_backward);
  library.def("call_count() -> int", [] { return call_count.load(); });
}
