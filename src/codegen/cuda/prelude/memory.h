// Wide loads and stores, atomic updates, and checks.
#pragma once

#include "codegen/cuda/prelude/arithmetic.h"

namespace graphopt::generated {

// Its alignment makes a copy of it one instruction for each 16 bytes.
template <class T, int V>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T at[V];
};

template <int V, class T>
GRAPHOPT_DEVICE Pack<T, V> load(const T* first) {
  return *reinterpret_cast<const Pack<T, V>*>(first);
}

template <int V, class T>
GRAPHOPT_DEVICE void store(T* first, const Pack<T, V>& pack) {
  *reinterpret_cast<Pack<T, V>*>(first) = pack;
}

GRAPHOPT_DEVICE bool from_bool(u8 byte) { return byte != 0; }
GRAPHOPT_DEVICE u8 to_bool(bool truth) { return truth ? 1 : 0; }

template <class T>
GRAPHOPT_DEVICE void add_atomically(T* address, T term) {
  atomicAdd(address, term);
}
GRAPHOPT_DEVICE void add_atomically(i64* address, i64 term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(term));
}

// The hardware swaps whole words, so a narrower element's neighbours are written back as they are.
template <class Word, class T, class Update>
GRAPHOPT_DEVICE void update_atomically(T* address, const Update& update) {
  const auto skipped = reinterpret_cast<u64>(address) % sizeof(Word);
  auto* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - skipped);
  for (Word expected = 0;;) {
    Pack<T, sizeof(Word) / sizeof(T)> elements;
    memcpy(&elements, &expected, sizeof(Word));
    elements.at[skipped / sizeof(T)] = update(elements.at[skipped / sizeof(T)]);
    Word wanted = 0;
    memcpy(&wanted, &elements, sizeof(Word));
    const Word found = atomicCAS(word, expected, wanted);
    if (found == expected) return;
    expected = found;
  }
}

GRAPHOPT_DEVICE i64 wrap_index(i64 index, i64 size) { return index < 0 ? index + size : index; }
GRAPHOPT_DEVICE bool is_inside(i64 index, i64 size) {
  return static_cast<u64>(index) < static_cast<u64>(size);
}

}  // namespace graphopt::generated
