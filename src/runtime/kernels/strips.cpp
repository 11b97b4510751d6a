// Multiplies f32 rows by weights that are read at their own width, and widened in registers.
#include "runtime/kernels/elements.h"

namespace graphopt::runtime {
namespace {

constexpr int64_t width = lanes<float>;

constexpr bool is_integer(Code type) { return type == Code::I8 || type == Code::I4; }

// Code number `place` of each word.
template <Code Type>
[[gnu::always_inline]] inline Floats decode(Words words, int place) {
  if constexpr (Type == Code::F32) return Floats(words);
  if constexpr (Type == Code::Bf16) return Floats(place == 0 ? words << 16 : words & 0xffff'0000);
  if constexpr (Type == Code::F16)
    return widen_f16(__builtin_convertvector(words >> (16 * place), Halves));
#ifdef __AVX512F__
  if constexpr (Type == Code::I4) {
    // A permutation looks at the low four bits of each lane, so it does the masking too.
    constexpr Floats values = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return _mm512_maskz_permutexvar_ps(all_lanes, __m512i(words >> (4 * place)), values);
  }
#endif
  constexpr int bits = 32 / codes_in_word(Type);
  return __builtin_convertvector(Integers(words << (32 - (bits * (place + 1)))) >> (32 - bits),
                                 Floats);
}

// What each code needs before it is multiplied. To correct the sums afterwards would be cheaper,
// but loses digits where a zero nearly cancels the codes, and makes NaN of an infinite activation.
enum class Correction : uint8_t { None, Shift, Whole };

// The sums of one group, for `Height` rows and `Strips` strips.
template <Code Type, Correction Corrects, int Height, int Strips>
struct Tile {
  static constexpr int in_word = codes_in_word(Type);
  // A low tile keeps several sums for each result, to hide the latency of a multiply-add.
  static constexpr int chains = Height * Strips > 4 ? 1 : smaller(in_word, 8 / (Height * Strips));

  Floats sums[Height][Strips][chains] = {};
  Floats scales[Strips], shifts[Strips], offsets[Strips];

  [[gnu::always_inline]] Tile(const StripFormat& format, const char* strip, int64_t group) {
    GRAPHOPT_UNROLL
    for (int s = 0; s < Strips; ++s, strip += format.bytes) {
      const auto own = [&](int64_t start) {
        return load_as_floats<Element::F32>(strip + start + (group * vector_bytes));
      };
      scales[s] = broadcast(1.0F);
      if (is_integer(Type) && format.has_scales) {
        scales[s] = format.has_half_scales
                        ? load_as_floats<Element::F16>(strip + (group * width * 2))
                        : own(0);
      }
      if constexpr (Corrects != Correction::None)
        shifts[s] = format.has_shifts ? own(format.shifts_start) : broadcast(format.common_shift);
      if constexpr (Corrects == Correction::Whole) offsets[s] = own(format.offsets_start);
    }
  }

  [[gnu::always_inline]] void add(const float* const (&a)[Height], int64_t at, const char* words,
                                  int64_t strip_bytes) {
    Words loaded[Strips];
    GRAPHOPT_UNROLL
    for (int s = 0; s < Strips; ++s) loaded[s] = load_bytes<Words>(words + (s * strip_bytes));
    GRAPHOPT_UNROLL
    for (int place = 0; place < in_word; ++place) {
      // A high tile has no registers to spare for the words, and so loads them again.
      if constexpr (Height * Strips > 8) asm("" : "+r"(words));
      Floats weights[Strips];
      GRAPHOPT_UNROLL
      for (int s = 0; s < Strips; ++s) {
        weights[s] = decode<Type>(
            Height * Strips > 8 ? load_bytes<Words>(words + (s * strip_bytes)) : loaded[s], place);
        if constexpr (Corrects != Correction::None) weights[s] += shifts[s];
        if constexpr (Corrects == Correction::Whole)
          weights[s] = (weights[s] * scales[s]) + offsets[s];
      }
      GRAPHOPT_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Floats factor = broadcast(a[r][at + place]);
        GRAPHOPT_UNROLL
        for (int s = 0; s < Strips; ++s) sums[r][s][place % chains] += factor * weights[s];
      }
    }
  }

  [[nodiscard, gnu::always_inline]] Floats total(int row, int strip) const {
    Floats sum = sums[row][strip][0];
    GRAPHOPT_UNROLL
    for (int chain = 1; chain < chains; ++chain) sum += sums[row][strip][chain];
    return is_integer(Type) && Corrects != Correction::Whole ? sum * scales[strip] : sum;
  }
};

template <Code Type, Correction Corrects, int Height, int Strips>
[[gnu::noinline]] void multiply_tile(const StripProduct& product, int64_t row, int64_t strip) {
  const StripFormat format = *product.format;
  const int64_t in_panel = strip % format.panel_strips;
  const char* const b = product.b + ((strip - in_panel) * format.bytes) + (in_panel * vector_bytes);
  const int64_t step = format.panel_strips * vector_bytes;
  const int64_t apart = format.panel_strips > 1 ? vector_bytes : format.bytes;  // of the strips
  const float* a[Height];
  GRAPHOPT_UNROLL
  for (int r = 0; r < Height; ++r) a[r] = product.a.data + ((row + r) * product.a.stride);
  float* const out = product.out.data + (row * product.out.stride) + (strip * width);
  const int64_t out_stride = product.out.stride;

  // Only the first rows meet these strips in memory. They prefetch a fixed distance ahead in each,
  // and then in the strips that come next, but never in another thread's.
  constexpr int64_t distance = 8192 / Strips;  // twice what a core has in flight
  Prefetch* const prefetch = row == 0 ? product.prefetch : nullptr;
  const bool has_next = strip + Strips < product.strips + product.later_strips;
  const char* const end = b + (format.bytes * format.panel_strips);
  const char* ahead = b + (format.panel_strips *
                           smaller(format.words_start + distance, format.bytes - vector_bytes));
  int64_t pace = row == 0 && prefetch == nullptr ? step : 0;
  for (int64_t at = 0; pace > 0 && has_next && at < format.words_start; at += cache_line) {
    for (int s = 0; s < Strips; ++s)
      __builtin_prefetch(b + ((Strips + s) * format.bytes) + at, 0, 2);
  }

  const char* words = b + format.words_start;
  int64_t at = 0;
  for (int64_t group = 0; group < format.groups; ++group) {
    Tile<Type, Corrects, Height, Strips> tile(format, b, group);
    for (int64_t left = format.group_words; left > 0; --left) {
      if (prefetch != nullptr) prefetch->advance();
      GRAPHOPT_UNROLL
      for (int s = 0; s < Strips; ++s) __builtin_prefetch(ahead + (s * apart), 0, 2);
      ahead += pace;
      if (ahead == end) [[unlikely]] {
        ahead = has_next ? b + (Strips * format.bytes) + format.words_start : b;
        if (!has_next) pace = 0;
      }
      tile.add(a, at, words, apart);
      at += codes_in_word(Type);
      words += step;
    }
    GRAPHOPT_UNROLL
    for (int s = 0; s < Strips; ++s) {
      GRAPHOPT_UNROLL
      for (int r = 0; r < Height; ++r) {
        float* const result = out + (r * out_stride) + (s * width);
        store(result, tile.total(r, s) + (is_integer(Type) && group > 0 ? load(result) : Floats{}));
      }
    }
  }
}

template <Code Type, Correction Corrects = Correction::None>
void multiply_as(const StripProduct& product) {
  constexpr int most_strips = vector_registers / 8;  // as many as a panel has
  for (int64_t strip = 0; strip < product.strips;) {
    const bool is_wide = strip + most_strips <= product.strips;
    for (int64_t row = 0; row < product.rows; row += tile_height) {
      with_constant<tile_height>(product.rows - row, [&]<int Height>() {
        if (is_wide) return multiply_tile<Type, Corrects, Height, most_strips>(product, row, strip);
        multiply_tile<Type, Corrects, Height, 1>(product, row, strip);
      });
    }
    strip += is_wide ? most_strips : 1;
  }
}

template <Code Type>
void multiply_integers(const StripProduct& product) {
  const StripFormat& format = *product.format;
  if (format.has_offsets) return multiply_as<Type, Correction::Whole>(product);
  if (format.has_shifts || format.common_shift != 0)
    return multiply_as<Type, Correction::Shift>(product);
  multiply_as<Type>(product);
}

void multiply(const StripProduct& product) {
  switch (product.format->code) {
    case Code::F32:
      return multiply_as<Code::F32>(product);
    case Code::Bf16:
      return multiply_as<Code::Bf16>(product);
    case Code::F16:
      return multiply_as<Code::F16>(product);
    case Code::I8:
      return multiply_integers<Code::I8>(product);
    case Code::I4:
      return multiply_integers<Code::I4>(product);
  }
}

}  // namespace

template <>
StripKernels kernels_for<StripKernels, compiled_isa>() {
  return {multiply};
}

}  // namespace graphopt::runtime
