#include "runtime/kernels/exponential.h"
#include "runtime/kernels/kernels.h"

namespace graphopt::runtime {
namespace {

template <typename T>
T cross_entropy(T* logits, int64_t classes, int64_t target, T weight) {
  // A NaN may be lost here, but still reaches the sum.
  const auto larger = [](Vector<T> a, Vector<T> b) { return a > b ? a : b; };
  for (int64_t at = classes; at % lanes<T> != 0; ++at) logits[at] = -infinity<T>;
  Vector<T> maxima = broadcast(-infinity<T>);
  for (int64_t at = 0; at < classes; at += lanes<T>) maxima = larger(load(logits + at), maxima);
  const T maximum = reduce_lanes<T>(maxima, larger);
  const T picked = logits[target] - maximum;

  constexpr int64_t stretch = 64 * lanes<T>;  // that single precision sums accurately
  double sum = 0;
  for (int64_t first = 0; first < classes; first += stretch) {
    Vector<T> sums{};
    for (int64_t at = first; at < smaller(first + stretch, classes); at += lanes<T>) {
      const Vector<T> terms = exponential(load(logits + at) - maximum);
      store(logits + at, terms);
      sums += terms;
    }
    sum += sum_lanes<T>(sums);
  }

  const auto factor = static_cast<T>(weight / sum);
  for (int64_t at = 0; at < classes; at += lanes<T>) store(logits + at, load(logits + at) * factor);
  logits[target] -= weight;
  return static_cast<T>(__builtin_log(sum) - picked);
}

}  // namespace

template <>
LossKernels<float> kernels_for<LossKernels<float>, compiled_isa>() {
  return {cross_entropy<float>};
}

template <>
LossKernels<double> kernels_for<LossKernels<double>, compiled_isa>() {
  return {cross_entropy<double>};
}

}  // namespace graphopt::runtime
