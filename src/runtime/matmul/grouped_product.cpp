// A product for each group, as in a mixture of experts. The groups' sizes come from the data, so
// each product is planned as it is met.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <string>

#include "runtime/arena.h"
#include "runtime/failure.h"
#include "runtime/routine.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

class GroupedProduct final : public Routine {
 public:
  GroupedProduct(const Routines::GroupedMatmul& grouped, int threads)
      : grouped_(grouped), threads_(threads) {}

  [[nodiscard]] bool calls_out() const override { return true; }

  void run(void* const* data, std::byte* /*scratch*/) const override {
    const Operand& a = grouped_.a;
    const Operand& b = grouped_.b;
    const Operand& out = grouped_.out;
    // Of the two operands without a dim for the groups, the dim that the groups divide.
    const std::array<size_t, 3> dims = is_stacked(b)   ? std::array<size_t, 3>{0, 0, 0}
                                       : is_stacked(a) ? std::array<size_t, 3>{0, 1, 1}
                                                       : std::array<size_t, 3>{1, 0, 0};
    const int64_t length = is_stacked(a) ? b.sizes[1] : a.sizes[dims[0]];
    const std::span ends(grouped_.ends.in<const int32_t>(data), grouped_.ends.sizes.at(0));
    if (!ends.empty() &&
        (ends.front() < 0 || ends.back() > length || !std::ranges::is_sorted(ends)))
      throw Failure(GRAPHOPT_FAILED,
                    "the groups' offsets must rise to at most " + std::to_string(length));
    if (!is_stacked(out) && (ends.empty() || ends.back() < length))
      std::memset(out.in(data), 0, out.sizes[0] * out.sizes[1] * out.dtype.bits / 8);

    for (size_t group = 0; group < ends.size(); ++group) {
      const Interval range{group > 0 ? ends[group - 1] : 0, ends[group]};
      std::array<void*, 3> starts{};
      const auto part = [&](const Operand& whole, size_t slot) {
        Operand matrix{true,
                       whole.dtype,
                       {whole.sizes.end() - 2, whole.sizes.end()},
                       {whole.strides.end() - 2, whole.strides.end()},
                       false,
                       slot};
        const size_t dim = dims.at(slot);
        if (!is_stacked(whole)) matrix.sizes[dim] = range.size();
        const int64_t offset = is_stacked(whole) ? static_cast<int64_t>(group) * whole.strides[0]
                                                 : range.begin * whole.strides[dim];
        starts.at(slot) = whole.in<char>(data) + (offset * whole.dtype.bits / 8);
        return matrix;
      };
      const RoutinePointer product =
          make_matmul({.a = part(a, 0), .b = part(b, 1), .out = part(out, 2)}, threads_);
      const AlignedBytes scratch = allocate_aligned(static_cast<int64_t>(product->scratch_bytes()));
      product->run(starts.data(), reinterpret_cast<std::byte*>(scratch.get()));
    }
  }

 private:
  static bool is_stacked(const Operand& operand) { return operand.sizes.size() == 3; }

  Routines::GroupedMatmul grouped_;
  int threads_;
};

}  // namespace

RoutinePointer make_grouped_matmul(const RoutineSpec& spec) {
  return std::make_unique<GroupedProduct>(spec.read<Routines::GroupedMatmul>(), spec.threads);
}

}  // namespace graphopt::runtime
