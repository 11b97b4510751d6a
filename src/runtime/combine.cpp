#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "runtime/routine.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

template <class T>
class Combine final : public Routine {
 public:
  Combine(const Routines::Combine& combine, int threads)
      : combine_(combine),
        parts_(combine.partials.sizes.at(0)),
        length_(combine.partials.sizes.at(1)),
        // Each cache line comes from another core, and is widened.
        threads_(useful_threads(static_cast<double>(parts_ * length_ * 8 * move_cost), threads)) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    using Limits = std::numeric_limits<T>;
    // Unsigned integers wrap around, as eager's do.
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
    switch (combine_.combiner) {
      case Combiner::Sum:
        return fold<Wide>(data, 0, [](Wide a, Wide b) { return a + b; });
      case Combiner::Product:
        return fold<Wide>(data, 1, [](Wide a, Wide b) { return a * b; });
      case Combiner::Max:
        return fold<T>(data, Limits::has_infinity ? -Limits::infinity() : Limits::lowest(),
                       [](T a, T b) { return a >= b || std::isnan(a) ? a : b; });
      case Combiner::Min:
        return fold<T>(data, Limits::has_infinity ? Limits::infinity() : Limits::max(),
                       [](T a, T b) { return a <= b || std::isnan(a) ? a : b; });
    }
  }

 private:
  // Columns for each task: a cache line of f32, whose totals stay in registers.
  static constexpr int64_t kBlock = 16;

  template <class Total, class Function>
  void fold(void* const* data, Total identity, Function function) const {
    const T* const partials = combine_.partials.in<const T>(data);
    T* const out = combine_.out.in<T>(data);
    for_each_task(threads_, ceil_div(length_, kBlock), [&](int64_t block, int /*worker*/) {
      const int64_t first = block * kBlock;
      const int64_t count = std::min(kBlock, length_ - first);
      std::array<Total, kBlock> totals{};
      totals.fill(identity);
      for (int64_t part = 0; part < parts_; ++part) {
        const T* partial = partials + (part * length_) + first;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i)
          totals[i] = function(totals[i], static_cast<Total>(partial[i]));
      }
      for (int64_t i = 0; i < count; ++i) out[first + i] = static_cast<T>(totals[i]);
    });
  }

  Routines::Combine combine_;
  int64_t parts_;
  int64_t length_;
  int threads_;
};

}  // namespace

RoutinePointer make_combine(const RoutineSpec& spec) {
  const auto combine = spec.read<Routines::Combine>();
  const DLDataType dtype = combine.partials.dtype;
  const auto make = [&]<class T>(T /*element*/) {
    return std::make_unique<Combine<T>>(combine, spec.threads);
  };
  if (dtype.code == kDLFloat && dtype.bits == 32) return make(float{});
  if (dtype.code == kDLFloat && dtype.bits == 64) return make(double{});
  if (dtype.code == kDLUInt && dtype.bits == 8) return make(uint8_t{});
  if (dtype.code == kDLInt && dtype.bits == 8) return make(int8_t{});
  if (dtype.code == kDLInt && dtype.bits == 16) return make(int16_t{});
  if (dtype.code == kDLInt && dtype.bits == 32) return make(int32_t{});
  if (dtype.code == kDLInt && dtype.bits == 64) return make(int64_t{});
  throw std::invalid_argument("partial results of this dtype cannot be combined");
}

}  // namespace graphopt::runtime
