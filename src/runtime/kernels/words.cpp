// Products of words, and the packing and conversion around them.
#include "runtime/kernels/elements.h"
#include "runtime/kernels/tiles.h"

namespace graphopt::runtime {
namespace {

constexpr int64_t width = lanes<float>;
constexpr uint32_t sign_bits = 0x8080'8080;

[[gnu::flatten]] void pack_along(Lines from, Element as, Rows<float> to, int64_t lines,
                                 int64_t depth) {
  const bool rounds = from.element == Element::F32 && as == Element::Bf16;
  const uint32_t flipped = from.element == Element::I8 && as == Element::U8 ? sign_bits : 0;
  const int64_t bytes = depth * bytes_of(as);
  for (int64_t line = 0; line < lines; ++line) {
    const char* source = from[line];
    char* target = reinterpret_cast<char*>(to[line]);
    if (!rounds) {
      // Flipped padding does no harm, since the other factor's is zero.
      in_steps<vector_bytes>(bytes, [&](int64_t at, int64_t count) {
        store_bytes(target + at, load_bytes<Words>(source + at, count) ^ flipped);
      });
      continue;
    }
    store_bytes(target + ((bytes - 1) / vector_bytes * vector_bytes), Words{});
    in_steps<width>(depth, [&](int64_t at, int64_t count) {
      store_bytes(target + (2 * at),
                  narrow_bf16(load_as_floats<Element::F32>(source + (4 * at), count)));
    });
  }
}

// `read(address, count)` gives some elements of a line, each in the low bits of a lane.
template <int InWord, typename Read>
[[gnu::flatten]] void interleave(Lines from, Rows<float> to, int64_t depth, int64_t columns,
                                 const Read& read) {
  const int64_t size = bytes_of(from.element);
  in_steps<InWord>(depth, [&](int64_t first, int64_t lines) {
    const char* source = from[first];
    float* target = to[first / InWord];
    in_steps<width>(columns, [&](int64_t column, int64_t count) {
      Words words{};
      GRAPHOPT_UNROLL
      for (int line = 0; line < InWord; ++line) {
        if (line < lines)
          words |= read(source + (line * from.stride) + (column * size), count)
                   << (line * 32 / InWord);
      }
      store(target + column, Floats(words));
    });
  });
}

void pack_across(Lines from, Element as, Rows<float> to, int64_t depth, int64_t columns) {
  if (bytes_of(as) == 1) {
    const uint32_t flipped = from.element == Element::I8 && as == Element::U8 ? 0x80 : 0;
    interleave<4>(from, to, depth, columns, [=](const char* at, int64_t count) {
      return extend(load_bytes<Bytes>(at, count)) ^ flipped;
    });
  } else if (as == Element::F32) {
    interleave<1>(from, to, depth, columns,
                  [](const char* at, int64_t count) { return load_bytes<Words>(at, 4 * count); });
  } else if (from.element == Element::F32) {
    interleave<2>(from, to, depth, columns, [](const char* at, int64_t count) {
      return extend(narrow_bf16(load_as_floats<Element::F32>(at, count)));
    });
  } else {
    interleave<2>(from, to, depth, columns, [](const char* at, int64_t count) {
      return extend(load_bytes<Halves>(at, 2 * count));
    });
  }
}

struct OfWords {
  static Floats spread(const float* a) {
    uint32_t word = 0;
    __builtin_memcpy(&word, a, sizeof word);
    return Floats(broadcast(word));
  }
};

#ifdef __AVX512BF16__
struct DotOfBf16 : OfWords {
  static Floats add(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, __m512bh(b), __m512bh(a));
  }
  static Floats add(Floats sum, Floats addend) { return sum + addend; }
};
constexpr auto multiply_bf16 = multiply<DotOfBf16, float>;
#else
constexpr void (*multiply_bf16)(const Product<float>&) = nullptr;
#endif

struct DotOfBytes : OfWords {
#ifdef __AVX512VNNI__
  static Floats add(Floats sum, Floats a, Floats b) {
    // With the intrinsic, g++ copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#else
  using Shorts = Vector<int16_t>;
  using UnsignedShorts = Vector<uint16_t>;

  static Words sum_pairs(Shorts a, Shorts b) {
#if defined(__AVX512BW__)
    return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
    return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
    const auto products = Words(a * b);  // A u8 times an i8 fits 16 bits.
    return Words((Integers(products << 16) >> 16) + (Integers(products) >> 16));
#endif
  }

  // The instruction that multiplies bytes saturates, so even and odd ones are widened apart.
  static Floats add(Floats sum, Floats a, Floats b) {
    const Words even = sum_pairs(Shorts(a) & 0xff, Shorts(UnsignedShorts(b) << 8) >> 8);
    const Words odd = sum_pairs(Shorts(UnsignedShorts(a) >> 8), Shorts(b) >> 8);
    return Floats(Words(sum) + even + odd);
  }
#endif
  static Floats add(Floats sum, Floats addend) { return Floats(Words(sum) + Words(addend)); }
};

// Calls body(line, column, count) for each vector.
template <typename Body>
[[gnu::flatten]] void for_each_vector(int64_t lines, int64_t columns, const Body body) {
  for (int64_t line = 0; line < lines; ++line)
    in_steps<width>(columns, [&](int64_t column, int64_t count) { body(line, column, count); });
}

void convert(Lines from, Lines addend, Lines out, int64_t lines, int64_t columns) {
  if (from.element == Element::I32) {
    return for_each_vector(lines, columns, [=](int64_t line, int64_t column, int64_t count) {
      auto sums = load_bytes<Words>(from[line] + (4 * column), 4 * count);
      if (addend.data != nullptr) sums += load_bytes<Words>(addend[line] + (4 * column), 4 * count);
      store_bytes(out[line] + (4 * column), sums, 4 * count);
    });
  }
  with_float_type(from.element, [&]<Element From>() {
    with_float_type(addend.element, [&]<Element Addend>() {
      with_float_type(out.element, [&]<Element Out>() {
        for_each_vector(lines, columns, [=](int64_t line, int64_t column, int64_t count) {
          Floats sums = load_as_floats<From>(from[line] + (column * bytes_of(From)), count);
          if (addend.data != nullptr)
            sums += load_as_floats<Addend>(addend[line] + (column * bytes_of(Addend)), count);
          store_floats_as<Out>(out[line] + (column * bytes_of(Out)), sums, count);
        });
      });
    });
  });
}

}  // namespace

template <>
WordKernels kernels_for<WordKernels, compiled_isa>() {
  return {pack_along, pack_across, multiply_bf16, multiply<DotOfBytes, float>, convert};
}

}  // namespace graphopt::runtime
