#include "runtime/matmul/strips.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace graphopt::runtime {
namespace {

// Strips hold signed codes, so unsigned ones lose this much.
constexpr int unsigned_middle = 128;

Code code_for(Element element) {
  if (element == Element::F32) return Code::F32;
  if (element == Element::Bf16) return Code::Bf16;
  return element == Element::F16 ? Code::F16 : Code::I8;
}

int code_at(const char* code, Element element) {
  return element == Element::U8 ? static_cast<int>(static_cast<uint8_t>(*code))
                                : static_cast<int>(static_cast<int8_t>(*code));
}

std::span<const float> values_of(const Operand& operand, void* const* data) {
  if (!operand.present) return {};
  return {operand.in<const float>(data), static_cast<size_t>(operand.sizes[0] * operand.sizes[1])};
}

}  // namespace

Strips::Strips(const Routines::QuantizedMatmul& matmul, bool rounds_to_bf16)
    : codes_(matmul.codes),
      zeros_(matmul.zeros),
      scales_(matmul.scales),
      offsets_(matmul.offsets),
      stored_(rounds_to_bf16 ? Element::Bf16 : element_of(codes_.dtype)),
      depth_(matmul.codes.sizes.at(0)),
      columns_(matmul.codes.sizes.at(1)),
      general_{.code = code_for(stored_),
               .has_scales = scales_.present,
               .has_shifts = zeros_.present,
               .has_offsets = offsets_.present,
               .common_shift = stored_ == Element::U8 ? float{unsigned_middle} : 0} {
  for (const Operand* operand : {&zeros_, &scales_, &offsets_}) {
    if (operand->present) general_.groups = operand->sizes.at(0);
  }
  lay_out(general_);
}

void Strips::lay_out(StripFormat& format) const {
  const auto bytes_for_groups = [&](bool is_present, int64_t size) {
    return is_present ? round_up(format.groups * width() * size, cache_line) : 0;
  };
  format.group_words = ceil_div(depth_ / format.groups, codes_in_word(format.code));
  format.shifts_start = bytes_for_groups(format.has_scales, format.has_half_scales ? 2 : 4);
  format.offsets_start = format.shifts_start + bytes_for_groups(format.has_shifts, 4);
  format.words_start = format.offsets_start + bytes_for_groups(format.has_offsets, 4);
  format.bytes = format.words_start + (format.groups * format.group_words * width() * 4);
}

bool Strips::is_frozen() const {
  const auto is_fixed = [](const Operand& operand) {
    return !operand.present || operand.is_frozen;
  };
  return codes_.is_frozen && is_fixed(zeros_) && is_fixed(scales_) && is_fixed(offsets_);
}

std::vector<int64_t> Strips::layout() const {
  return {static_cast<int64_t>(stored_), depth_, columns_, codes_.row_stride, codes_.column_stride};
}

Strips::Fit Strips::fit(void* const* data) const {
  Fit fit{general_};
  if (general_.code != Code::I8) return fit;
  StripFormat& format = fit.format;

  AnyMatrix codes = codes_.any(data, 0);
  auto [lines, length] = std::pair(depth_, columns_);
  if (!codes.has_contiguous_rows()) {
    codes = codes.transposed();
    std::swap(lines, length);
  }
  int lowest = code_at(codes.bytes.data, stored_);
  int highest = lowest;
  for (int64_t line = 0; line < lines && highest - lowest < 16; ++line) {
    for (const char& code : std::span(codes.rows()[line], length)) {
      lowest = std::min(lowest, code_at(&code, stored_));
      highest = std::max(highest, code_at(&code, stored_));
    }
  }

  const std::span zeros = values_of(zeros_, data);
  const float zero = zeros.empty() ? 0 : zeros[0];
  format.has_shifts = std::ranges::count(zeros, zero) < std::ssize(zeros);
  format.has_offsets =
      std::ranges::any_of(values_of(offsets_, data), [](float x) { return x != 0; });
  fit.middle = stored_ == Element::U8 ? unsigned_middle : 0;
  if (highest - lowest < 16) {
    format.code = Code::I4;
    // If it can be the zero itself, the codes need no shift.
    const bool suits =
        zero >= static_cast<float>(highest - 7) && zero <= static_cast<float>(lowest + 8);
    fit.middle = suits ? static_cast<int>(zero) : lowest + 8;
  }
  format.common_shift = static_cast<float>(fit.middle) - zero;
  format.has_half_scales = std::ranges::all_of(values_of(scales_, data), [](float scale) {
    return static_cast<float>(static_cast<_Float16>(scale)) == scale;
  });
  lay_out(format);
  return fit;
}

void Strips::pack(void* const* data, const Fit& fit, Interval strips, char* memory) const {
  const StripFormat& format = fit.format;
  const AnyMatrix codes = codes_.any(data, 0);
  const Interval columns{strips.begin * width(), std::min(strips.end * width(), columns_)};
  if (format.code != Code::I4) {
    packer_.pack_right(codes.from(0, columns.begin), stored_, depth_, columns.size(), width(),
                       format.bytes / 4, reinterpret_cast<float*>(memory + format.words_start));
  }
  for (int64_t first = columns.begin; first < columns.end; first += width()) {
    const Interval own = block_at(first, width(), columns);
    char* const words = memory + format.words_start;
    int middle = 0;
    if (format.code == Code::I4) {
      middle = fit.middle;
      pack_nibbles(codes, middle, own, words);
    } else if (stored_ == Element::U8) {
      middle = unsigned_middle;
#pragma omp simd
      for (int64_t at = 0; at < format.bytes - format.words_start; ++at) words[at] ^= char(0x80);
    }
    pack_groups(data, format, middle, own, memory);
    memory += format.bytes;
  }
}

void Strips::pack_groups(void* const* data, const StripFormat& format, int middle, Interval columns,
                         char* strip) const {
  std::memset(strip, 0, format.words_start);
  const float* const scales = scales_.in<const float>(data);
  if (format.has_scales) {
    const Element type = format.has_half_scales ? Element::F16 : Element::F32;
    packer_.kernels.convert(AnyMatrix::of({scales + columns.begin, columns_}).rows(), {},
                            {strip, width() * bytes_of(type), type}, format.groups, columns.size());
  }
  for (int64_t group = 0; group < format.groups; ++group) {
    const auto own = [&](int64_t start) {
      return reinterpret_cast<float*>(strip + start) + (group * width());
    };
    const int64_t first = (group * columns_) + columns.begin;
    if (format.has_shifts) {
      const float* const zeros = zeros_.in<const float>(data) + first;
      std::transform(zeros, zeros + columns.size(), own(format.shifts_start),
                     [&](float zero) { return static_cast<float>(middle) - zero; });
    }
    if (format.has_offsets)
      std::copy_n(offsets_.in<const float>(data) + first, columns.size(),
                  own(format.offsets_start));
  }
}

void Strips::pack_nibbles(AnyMatrix codes, int middle, Interval columns, char* words) const {
  auto* const target = reinterpret_cast<uint32_t*>(words);
  const int64_t stride = width();
  std::fill_n(target, ceil_div(depth_, 8) * stride, 0);
  for (int64_t column = 0; column < columns.size(); ++column) {
    const char* code = codes.from(0, columns.begin + column).bytes.data;
    for (int64_t at = 0; at < depth_; ++at, code += codes.bytes.row_stride) {
      const auto nibble = static_cast<uint32_t>(code_at(code, stored_) - middle) & 15U;
      target[((at >> 3) * stride) + column] |= nibble << (4 * (at & 7));
    }
  }
}

Prefetch Strips::prefetch(void* const* data, Interval strips) const {
  const Interval columns{strips.begin * width(), std::min(strips.end * width(), columns_)};
  if (columns.empty()) return {};
  return codes_.any(data, 0).from(0, columns.begin).prefetch(depth_, columns.size());
}

}  // namespace graphopt::runtime
