// Prints this machine's fp32 FLOP/s and its bytes/s to and from memory, on all cores.
#include <omp.h>

#include <algorithm>
#include <array>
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
      const volatile float unknown = 0.5F;
      const Vector factor = Vector{} + unknown;
      std::array<Vector, kChains> chains{};
      for (Vector& chain : chains) chain += unknown;
      for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
        for (Vector& chain : chains) chain = (chain * factor) + factor;
      }
      for (const Vector& chain : chains) [[maybe_unused]]
        const volatile float kept = chain[0] + chain[kLanes - 1];
    }
  });
}

double bandwidth() {
  std::vector<float> data(size_t{1} << 27, 1);
  return best_rate(2.0 * sizeof(float) * static_cast<double>(data.size()), [&] {
#pragma omp parallel for simd
    for (float& value : data) value += 1;
  });
}

}  // namespace

int main() { std::printf("%g %g\n", flops(), bandwidth()); }
