// Chooses among the variants of the hand-written kernels.
#pragma once

#include <cstdint>
#include <type_traits>

namespace graphopt::runtime {

// Each includes those before it.
enum class Isa : uint8_t { Baseline, Avx2, Avx512, Avx512Vnni, Avx512Bf16 };

// The widest that this CPU has and GRAPHOPT_MAX_ISA allows.
Isa best_isa();

constexpr int64_t cache_line = 64;

// The size of one core's second-level cache.
int64_t core_cache_bytes();

// Specialized in kernels/, whose sources are compiled once per instruction set.
template <typename Kernels, Isa>
Kernels kernels_for();

struct WordKernels;

template <typename Kernels>
Kernels best_kernels() {
  [[maybe_unused]] const Isa isa = best_isa();
#ifdef __x86_64__
  // No others gain from the last two sets.
  if constexpr (std::is_same_v<Kernels, WordKernels>) {
    if (isa == Isa::Avx512Bf16) return kernels_for<Kernels, Isa::Avx512Bf16>();
    if (isa == Isa::Avx512Vnni) return kernels_for<Kernels, Isa::Avx512Vnni>();
  }
  if (isa >= Isa::Avx512) return kernels_for<Kernels, Isa::Avx512>();
  if (isa == Isa::Avx2) return kernels_for<Kernels, Isa::Avx2>();
#endif
  return kernels_for<Kernels, Isa::Baseline>();
}

}  // namespace graphopt::runtime
