// Prints this machine's fp32 FLOP/s and its bytes/s to and from memory, on all cores.
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// Keeps the compiler from knowing or discarding any lane.
thread_local volatile float unknown = 0.5F;

template <class Work>
double best_rate(double amount, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const double start = omp_get_wtime();
    work();
    best = std::max(best, amount / (omp_get_wtime() - start));
  }
  return best;
}

// Enough independent chains to hide the latency of a multiply-add.
double flops() {
  constexpr int kChains = 12;
  constexpr int kSteps = 4'000'000;
  return best_rate(2.0 * kLanes * kChains * kSteps * omp_get_max_threads(), [] {
#pragma omp parallel
    {
      const Vector factor = Vector{} + 0.5F;
      Vector chains[kChains] = {};  // As a template argument, Vector would lose its attribute.
      for (int i = 0; i < kChains * kLanes; ++i) chains[i / kLanes][i % kLanes] = unknown;
      for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
        for (Vector& chain : chains) chain = (chain * factor) + factor;
      }
      for (int i = 0; i < kChains * kLanes; ++i) unknown = chains[i / kLanes][i % kLanes];
    }
  });
}

double bandwidth() {
  constexpr size_t kCount = size_t{1} << 27;
  std::vector<float> data(kCount, 1);
  return best_rate(2.0 * sizeof(float) * kCount, [&] {
    float* values = data.data();
#pragma omp parallel for simd
    for (size_t i = 0; i < kCount; ++i) values[i] += 1;
  });
}

}  // namespace

int main() { std::printf("%g %g\n", flops(), bandwidth()); }
