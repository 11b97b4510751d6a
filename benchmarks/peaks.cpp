// Prints this machine's fp32 FLOP/s, its bytes/s to and from memory, and its bytes/s from memory
// alone, on all cores.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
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

// Each thread reads its part as this many streams, side by side, and prefetches so many vectors
// `ahead`.
template <size_t kStreams>
double read_rate(const float* data, size_t count, size_t ahead) {
  return best_rate(static_cast<double>(count * sizeof(float)), [&] {
#pragma omp parallel
    {
      const auto* vectors = reinterpret_cast<const Vector*>(data);
      const size_t length = count / kLanes / omp_get_num_threads() / kStreams;
      vectors += omp_get_thread_num() * kStreams * length;
      Vector sums[kStreams] = {};
      for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
        for (size_t stream = 0; stream < kStreams; ++stream) {
          if (ahead > 0) __builtin_prefetch(vectors + (stream * length) + i + ahead, 0, 2);
          sums[stream] += vectors[(stream * length) + i];
        }
      }
      for (const Vector& sum : sums) unknown = sum[0] + sum[kLanes - 1];
    }
  });
}

// On huge pages, and in the way that suits this machine best.
double read_bandwidth() {
  constexpr size_t kHugePage = size_t{2} << 20;
  constexpr size_t kBytes = 250 * kHugePage;
  constexpr size_t kCount = kBytes / sizeof(float);
  auto* data = static_cast<float*>(std::aligned_alloc(kHugePage, kBytes));
  madvise(data, kBytes, MADV_HUGEPAGE);
  std::fill_n(data, kCount, 1.0F);
  double best = 0;
  for (const size_t ahead : {0, 256})
    best = std::max({best, read_rate<1>(data, kCount, ahead), read_rate<4>(data, kCount, ahead)});
  std::free(data);
  return best;
}

}  // namespace

int main() { std::printf("%g %g %g\n", flops(), bandwidth(), read_bandwidth()); }
