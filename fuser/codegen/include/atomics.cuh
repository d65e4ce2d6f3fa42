// Stores that join their value to what is there.
#pragma once

namespace fuser {

// For Int32, Int, Float and Double. In Float, the hardware flushes subnormals to zero.
template <class T> FUSER_INLINE void add_at(T* buffer, int64 offset, T value) {
  atomic_add(address_to_combine(buffer, offset, 1, sizeof(T)), value);
}

template <class T> FUSER_INLINE void add_at(complex<T>* buffer, int64 offset, complex<T> value) {
  complex<T>* const element = address_to_combine(buffer, offset, 1, sizeof value);
  atomic_add(&element->re, value.re);
  atomic_add(&element->im, value.im);
}

template <int N> FUSER_INLINE void add_vector(float* buffer, int64 offset, const Vector<float, N>& vector) {
  static_assert(N <= 4);
  atomic_add_floats<N>(address_to_combine(buffer, offset, N, sizeof vector), vector.lanes);
}

template <int BYTES> struct Swapped { using Type = unsigned; };
template <> struct Swapped<8> { using Type = unsigned long long; };

template <class To, class From> FUSER_INLINE To low_bytes(From from) {
  To to{};
  copy_bytes<(sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From))>(&to, &from);
  return to;
}

// Takes what is in the word, leaving 1, and puts the product back. If that displaces another thread's, it goes on with
// that one. So warps merge their products, where a crowd at a compare and swap finishes one thread at a time.
template <class T, class Bits, class Multiply> FUSER_INLINE void hand_over(Bits* word, T value, Multiply multiply) {
  const Bits one = low_bytes<Bits>(T{1});
  for (Bits held = low_bytes<Bits>(value); held != one; held = exchange(word, held)) {
    const Bits taken = exchange(word, one);
    if (taken != one) held = low_bytes<Bits>(multiply(low_bytes<T>(taken), low_bytes<T>(held)));
  }
}

// By compare and swap, of the word that holds the element. An element that would stay as it is costs only a load.
template <bool MULTIPLIES, class T, class Combine>
FUSER_INLINE void combine_at(T* buffer, int64 offset, T value, Combine combine) {
  using Bits = typename Swapped<sizeof(T)>::Type;
  const auto address = reinterpret_cast<unsigned long long>(address_to_combine(buffer, offset, 1, sizeof(T)));
  Bits* const word = reinterpret_cast<Bits*>(address / sizeof(Bits) * sizeof(Bits));
  const int shift = address % sizeof(Bits) * 8;
  const Bits mask = ~Bits(0) >> 8 * (sizeof(Bits) - sizeof(T)) << shift;
  for (Bits seen = *static_cast<volatile Bits*>(word);;) {
    const Bits bits = low_bytes<Bits>(combine(low_bytes<T>(seen >> shift), value));
    const Bits wanted = (seen & ~mask) | bits << shift;
    if (wanted == seen || compare_and_swap(word, seen, wanted)) return;
    if constexpr (MULTIPLIES && sizeof(T) == sizeof(Bits)) return hand_over(word, value, combine);
  }
}

// Where two threads of a warp are about to store to one offset, the lower takes over the other's value. Returns whether
// this one still has a value to store. Every thread of the warp must call it.
template <class Index, class T, class Combine>
FUSER_INLINE bool merge_in_warp(bool wanted, Index offset, T& value, Combine combine) {
  if (!wanted) offset = -1;
#pragma unroll 1  // the atomics take far longer
  for (int mask = 1; mask < WARP; mask *= 2) {
    const bool same = shuffle_xor(offset, mask) == offset;
    const T other = shuffle_xor(value, mask);
    if (same && threadIdx.x & mask) offset = -1;
    else if (same) value = combine(value, other);
  }
  return offset >= 0;
}

}  // namespace fuser
