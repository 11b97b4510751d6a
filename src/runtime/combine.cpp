#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "runtime/routine.h"
#include "runtime/support/work.h"

namespace graphopt::runtime {
namespace {

template <class T>
class Combine final : public Routine {
 public:
  explicit Combine(const RoutineSpec& spec)
      : combiner_(static_cast<Combiner>(spec.integers.at(0))),
        parts_(spec.operands.at(0).sizes.at(0)),
        length_(spec.operands.at(0).sizes.at(1)),
        threads_(useful_threads(static_cast<double>(parts_ * length_ * move_cost), spec.threads)) {}

  void run(void* const* data, std::byte* /*scratch*/) const override {
    using Limits = std::numeric_limits<T>;
    // Unsigned integers wrap around, as eager's do.
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
    switch (combiner_) {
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
  static constexpr int64_t kBlock = 16;

  template <class Total, class Function>
  void fold(void* const* data, Total identity, Function function) const {
    for_each_task(threads_, ceil_div(length_, kBlock), [&](int64_t block, int /*worker*/) {
      const int64_t first = block * kBlock;
      const int64_t count = std::min(kBlock, length_ - first);
      std::array<Total, kBlock> totals{};
      totals.fill(identity);
      for (int64_t part = 0; part < parts_; ++part) {
        const T* partial = static_cast<const T*>(data[0]) + (part * length_) + first;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i)
          totals[i] = function(totals[i], static_cast<Total>(partial[i]));
      }
      for (int64_t i = 0; i < count; ++i)
        static_cast<T*>(data[1])[first + i] = static_cast<T>(totals[i]);
    });
  }

  Combiner combiner_;
  int64_t parts_;
  int64_t length_;
  int threads_;
};

}  // namespace

RoutinePointer make_combine(const RoutineSpec& spec) {
  const DLDataType dtype = spec.operands.at(0).dtype;
  if (dtype.code == kDLFloat && dtype.bits == 32) return std::make_unique<Combine<float>>(spec);
  if (dtype.code == kDLFloat && dtype.bits == 64) return std::make_unique<Combine<double>>(spec);
  if (dtype.code == kDLUInt && dtype.bits == 8) return std::make_unique<Combine<uint8_t>>(spec);
  if (dtype.code == kDLInt && dtype.bits == 8) return std::make_unique<Combine<int8_t>>(spec);
  if (dtype.code == kDLInt && dtype.bits == 16) return std::make_unique<Combine<int16_t>>(spec);
  if (dtype.code == kDLInt && dtype.bits == 32) return std::make_unique<Combine<int32_t>>(spec);
  if (dtype.code == kDLInt && dtype.bits == 64) return std::make_unique<Combine<int64_t>>(spec);
  throw std::invalid_argument("partial results of this dtype cannot be combined");
}

}  // namespace graphopt::runtime
