#include "runtime/isa.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

namespace graphopt::runtime {
namespace {

Isa supported_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("f16c")) {
    return Isa::Baseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return Isa::Avx2;
  if (!__builtin_cpu_supports("avx512vnni")) return Isa::Avx512;
  return __builtin_cpu_supports("avx512bf16") ? Isa::Avx512Bf16 : Isa::Avx512Vnni;
#else
  return Isa::Baseline;
#endif
}

Isa allowed_isa() {
  const char* setting = std::getenv("GRAPHOPT_MAX_ISA");
  const std::string_view name = setting != nullptr ? setting : "";
  if (name.empty() || name == "avx512") return Isa::Avx512Bf16;
  if (name == "avx512_vnni") return Isa::Avx512Vnni;
  if (name == "avx512_core") return Isa::Avx512;
  if (name == "avx2") return Isa::Avx2;
  if (name == "baseline") return Isa::Baseline;
  throw std::invalid_argument("GRAPHOPT_MAX_ISA is '" + std::string(name) +
                              "', but must be avx512, avx512_vnni, avx512_core, avx2 or baseline");
}

}  // namespace

Isa best_isa() { return std::min(supported_isa(), allowed_isa()); }

int64_t core_cache_bytes() {
  // Larger figures are for caches that several cores share; some systems report none.
  constexpr int64_t smallest = int64_t{256} << 10;
  constexpr int64_t largest = int64_t{2} << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr int64_t reported = 0;
#endif
  return std::clamp(reported, smallest, largest);
}

}  // namespace graphopt::runtime
