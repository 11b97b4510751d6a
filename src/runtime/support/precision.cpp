#include "runtime/support/precision.h"

#include <array>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "runtime/kernels/kernels.h"
#include "runtime/work.h"

namespace graphopt::runtime {
namespace {

constexpr size_t max_operands = 12;  // those of attention's gradient

ConversionKernels::Convert find_conversion(DLDataType from, DLDataType to) {
  const auto kernels = best_kernels<ConversionKernels>();
  if (is_bf16(from) && is_f32(to)) return kernels.bf16_to_f32;
  if (is_f32(from) && is_bf16(to)) return kernels.f32_to_bf16;
  if (is_f16(from) && is_f32(to)) return kernels.f16_to_f32;
  if (is_f32(from) && is_f16(to)) return kernels.f32_to_f16;
  if (is_f32(from) && is_f64(to)) return kernels.f32_to_f64;
  if (is_f32(from) && is_f32(to)) return kernels.round_to_bf16;
  throw std::invalid_argument(
      "products, convolutions and attention need operands of one type: f32, f64, bf16 or f16");
}

// Moves an operand to or from its dense, wide copy. Broadcast dims are not expanded.
class Conversion {
 public:
  Conversion(const Operand& narrow, DLDataType wide_type, bool is_result, int threads)
      : wide_(narrow),
        narrow_bytes_(narrow.dtype.bits / 8),
        is_result_(is_result),
        convert_(is_result ? find_conversion(wide_type, narrow.dtype)
                           : find_conversion(narrow.dtype, wide_type)) {
    wide_.dtype = wide_type;
    std::vector<size_t> order(narrow.sizes.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t dim) { return narrow.strides[dim]; });
    for (const size_t dim : order) {
      const Dim next{narrow.sizes[dim], narrow.strides[dim]};
      if (next.stride == 0 && next.size > 0) continue;
      wide_.strides[dim] = count_;
      count_ *= next.size;
      if (next.stride == dims_.back().size * dims_.back().stride) {
        dims_.back().size *= next.size;
      } else if (next.size != 1) {
        dims_.push_back(next);
      }
    }
    threads_ = useful_threads(static_cast<double>(count_ * move_cost), threads);
  }

  [[nodiscard]] const Operand& wide() const { return wide_; }
  [[nodiscard]] int64_t bytes() const { return count_ * wide_.dtype.bits / 8; }
  [[nodiscard]] bool is_result() const { return is_result_; }

  void run(std::byte* narrow, std::byte* wide) const {
    for_each_task(threads_, threads_, [&](int64_t part, int) {
      const Interval mine = share(count_, part, threads_, 64);
      for (int64_t at = mine.begin; at < mine.end;) {
        const int64_t length = std::min(mine.end - at, dims_[0].size - (at % dims_[0].size));
        std::byte* narrow_run = narrow + (narrow_offset(at) * narrow_bytes_);
        std::byte* wide_run = wide + (at * wide_.dtype.bits / 8);
        if (is_result_) {
          convert_(wide_run, narrow_run, length);
        } else {
          convert_(narrow_run, wide_run, length);
        }
        at += length;
      }
    });
  }

 private:
  struct Dim {
    int64_t size;
    int64_t stride;
  };

  [[nodiscard]] int64_t narrow_offset(int64_t position) const {
    int64_t offset = 0;
    for (const Dim& dim : dims_) {
      offset += position % dim.size * dim.stride;
      position /= dim.size;
    }
    return offset;
  }

  Operand wide_;
  int64_t narrow_bytes_;
  bool is_result_;
  ConversionKernels::Convert convert_;
  std::vector<Dim> dims_{{1, 1}};  // of the narrow operand, starting with a contiguous one
  int64_t count_ = 1;
  int threads_ = 1;
};

bool needs_conversion(const Operand& operand, DLDataType wide_type) {
  const bool is_dropout_key = operand.dtype.code == kDLInt && operand.sizes.empty();
  return operand.present && !is_dropout_key &&
         (operand.dtype.code != wide_type.code || operand.dtype.bits != wide_type.bits);
}

class Widened final : public Routine {
 public:
  // Gives the operand the type of its wide copy, if it needs one.
  void add(Operand& operand, DLDataType wide_type, bool is_result, bool is_rounded, int threads) {
    operand_count_ = std::max(operand_count_, operand.slot + 1);
    if (operand_count_ > max_operands) throw std::invalid_argument("too many operands");
    if (!is_rounded && !needs_conversion(operand, wide_type)) return;
    Conversion conversion(operand, wide_type, is_result, threads);
    operand = conversion.wide();
    const auto memory = layout_.reserve<std::byte>(conversion.bytes());
    copies_.push_back({operand.slot, std::move(conversion), memory});
  }

  [[nodiscard]] bool has_copies() const { return !copies_.empty(); }
  void wrap(RoutinePointer inner) { inner_ = std::move(inner); }
  // For the operands that get no copy, whatever their type.
  void pass_on(const Operand& operand) {
    operand_count_ = std::max(operand_count_, operand.slot + 1);
  }

  [[nodiscard]] size_t scratch_bytes() const override {
    return layout_.bytes() + inner_->scratch_bytes();
  }

  // An epilogue reads the result itself, and so cannot run while that is still a copy.
  [[nodiscard]] bool takes_epilogue() const override {
    return inner_->takes_epilogue() && std::ranges::none_of(copies_, [](const Copy& copy) {
             return copy.conversion.is_result();
           });
  }

  [[nodiscard]] bool calls_out() const override { return inner_->calls_out(); }

  void run(void* const* data, std::byte* scratch) const override { run_with(data, scratch, {}); }

  void run_with(void* const* data, std::byte* scratch, const Extras& extras) const override {
    const auto convert = [&](bool results) {
      for (const Copy& copy : copies_) {
        if (copy.conversion.is_result() != results) continue;
        copy.conversion.run(static_cast<std::byte*>(data[copy.slot]), copy.memory.in(scratch));
      }
    };
    std::array<void*, max_operands> wide{};
    std::copy_n(data, operand_count_, wide.begin());
    for (const Copy& copy : copies_) wide[copy.slot] = copy.memory.in(scratch);

    convert(false);
    inner_->run_with(wide.data(), scratch + layout_.bytes(), extras);
    convert(true);
  }

 private:
  struct Copy {
    size_t slot;
    Conversion conversion;
    ScratchArray<std::byte> memory;
  };

  size_t operand_count_ = 0;
  ScratchLayout layout_;
  std::vector<Copy> copies_;
  RoutinePointer inner_;
};

}  // namespace

RoutinePointer convert_operands(const Conversions& conversions, int threads,
                                const std::function<RoutinePointer()>& make) {
  const auto& [reads, writes, type, rounded, untouched] = conversions;
  auto widened = std::make_unique<Widened>();
  for (const Operand* operand : untouched) widened->pass_on(*operand);
  for (size_t i = 0; i < reads.size(); ++i)
    widened->add(*reads[i], type, /*is_result=*/false, i < rounded, threads);
  for (Operand* operand : writes) widened->add(*operand, type, /*is_result=*/true, false, threads);
  RoutinePointer inner = make();
  if (!inner || !widened->has_copies()) return inner;
  widened->wrap(std::move(inner));
  return widened;
}

}  // namespace graphopt::runtime
