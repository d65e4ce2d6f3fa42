// Index arithmetic, loads and stores.
#pragma once

namespace fuser {

// The index algebra never divides a negative number, so the cheaper unsigned instructions do.
template <class Index> FUSER_INLINE Index index_div(Index numerator, Index divisor) {
  assume(numerator >= 0, "division of a negative index");
  return Unsigned<Index>(numerator) / Unsigned<Index>(divisor);
}

template <class Index> FUSER_INLINE Index index_mod(Index numerator, Index divisor) {
  assume(numerator >= 0, "division of a negative index");
  return Unsigned<Index>(numerator) % Unsigned<Index>(divisor);
}

// By a divisor that only the launch knows. Its `reciprocal` comes from codegen/text.py, and suits 32-bit indices.
template <class Index> FUSER_INLINE Index index_div(Index numerator, Index divisor, int64 reciprocal) {
  if constexpr (sizeof(Index) > 4) return index_div(numerator, divisor);
  assume(numerator >= 0, "division of a negative index");
  return Unsigned<int64>(unsigned(numerator)) * unsigned(reciprocal) >> int(reciprocal >> 32);
}

template <class Index> FUSER_INLINE Index index_mod(Index numerator, Index divisor, int64 reciprocal) {
  return numerator - index_div(numerator, divisor, reciprocal) * divisor;
}

// Not as a signed minimum and maximum, which some compilers get wrong: see runtime/nvrtc.py.
template <class Index> FUSER_INLINE Index clamp_index(Index position, Index extent) {
  return position < 0 ? 0 : Index(minimum<Unsigned<Index>>(position, extent - 1));
}

// Stands for a value whose predicate never holds.
template <class T> FUSER_INLINE T unwanted(bool wanted) {
  assume(!wanted, "use of a value that the compiler proved unused");
  return T{};
}

// The first bad index that any kernel met. It lies in host memory; runtime/faults.py has its twin.
struct Fault {
  int claimed;
  int complete;
  int64 position;
  int64 extent;
  char op[104];
};

FUSER_COLD void report_bad_index(int64 position, int64 extent, const char* op, Fault* fault) {
  volatile Fault* record = fault;
  if (record->claimed || !claim(&fault->claimed)) return;
  record->position = position;
  record->extent = extent;
  int length = 0;
#pragma unroll 1
  for (; op[length] && length < int(sizeof fault->op) - 1; ++length) record->op[length] = op[length];
  record->op[length] = 0;
  __threadfence_system();
  record->complete = 1;
}

FUSER_INLINE int64 checked_index(int64 position, int64 extent, bool wanted, const char* op, Fault* fault) {
  if (Unsigned<int64>(position) < Unsigned<int64>(extent)) return position;
  if (wanted) report_bad_index(position, extent, op, fault);
  return 0;
}

template <class T, int N, bool PACKED = (sizeof(T) < 4 && sizeof(T) * N >= 4)>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T lanes[N];
};

// As an array of narrow elements, it would be taken apart and put together again at every branch.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector<T, N, true> {
  unsigned words[sizeof(T) * N / 4];
};

template <class T, int N> FUSER_INLINE T lane_of(const Vector<T, N, false>& vector, int lane) {
  return vector.lanes[lane];
}

template <class T, int N> FUSER_INLINE T lane_of(const Vector<T, N, true>& vector, int lane) {
  const unsigned bits = vector.words[lane * sizeof(T) / 4] >> lane * sizeof(T) % 4 * 8;
  T value;
  copy_bytes<sizeof(T)>(&value, &bits);
  return value;
}

// Lanes must be set in order.
template <class T, int N> FUSER_INLINE void set_lane(Vector<T, N, false>& vector, int lane, T value) {
  vector.lanes[lane] = value;
}

template <class T, int N> FUSER_INLINE void set_lane(Vector<T, N, true>& vector, int lane, T value) {
  unsigned bits = 0, &word = vector.words[lane * sizeof(T) / 4];
  copy_bytes<sizeof(T)>(&bits, &value);
  const int shift = lane * sizeof(T) % 4 * 8;
  word = shift ? word | bits << shift : bits;
}

// Not by a shift: CUDA 13 then takes a product of two bytes in the upper lane for its first factor alone.
template <int N> FUSER_INLINE void set_lane(Vector<int16, N, true>& vector, int lane, int16 value) {
  unsigned& word = vector.words[lane / 2];
  word = lane % 2 ? joined_halves(word, value) : value;
}

template <int N, class T> FUSER_INLINE Vector<T, N> splat(T value) {
  Vector<T, N> vector;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) set_lane(vector, lane, value);
  return vector;
}

template <class T, class... Rest> FUSER_INLINE Vector<T, 1 + sizeof...(Rest)> packed(T first, Rest... rest) {
  const T values[] = {first, rest...};
  Vector<T, 1 + sizeof...(Rest)> vector;
#pragma unroll
  for (int lane = 0; lane <= int(sizeof...(Rest)); ++lane) set_lane(vector, lane, values[lane]);
  return vector;
}

// An element of the pieces laid end to end. Once loops are unrolled `place` is a constant, and this costs nothing.
template <class T, int N, bool PACKED, class... Rest>
FUSER_INLINE T picked(uint8 place, const Vector<T, N, PACKED>& first, const Rest&... rest) {
  const Vector<T, N>* pieces[] = {&first, &rest...};
  return lane_of(*pieces[place / N], place % N);
}

// To half or bfloat16, two lanes to an instruction.
template <class T, int N> FUSER_INLINE Vector<T, N> narrowed(const Vector<float, N>& wide) {
  Vector<T, N> vector;
#pragma unroll
  for (int word = 0; word < N / 2; ++word) {
#ifdef FUSER_AMPERE_INSTRUCTIONS
    vector.words[word] = narrowed_pair(wide.lanes[2 * word], wide.lanes[2 * word + 1], T{});
#else
    vector.words[word] = cast<T>(wide.lanes[2 * word]).bits | unsigned(cast<T>(wide.lanes[2 * word + 1]).bits) << 16;
#endif
  }
  return vector;
}

template <class T> FUSER_INLINE T load(const T* buffer, int64 offset) {
  return *address_to_read(buffer, offset, 1, sizeof(T));
}

template <class T> FUSER_INLINE void store(T* buffer, int64 offset, T value) {
  *address_to_write(buffer, offset, 1, sizeof(T)) = value;
}

template <int N, class T> FUSER_INLINE Vector<T, N> load_vector(const T* buffer, int64 offset) {
  constexpr int WORD = alignof(Vector<T, N>);
  Vector<T, N> vector;
  copy_words<sizeof vector, WORD>(&vector, address_to_read(buffer, offset, N, WORD));
  return vector;
}

// Leaves out the lanes that lie outside the buffer's `span` of elements. Neither test can overflow.
template <int N, class Index, class T>
FUSER_INLINE Vector<T, N> load_straddling(const T* buffer, Index offset, Index span) {
  Vector<T, N> vector;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    set_lane(vector, lane, lane >= -offset && offset < span - lane ? load(buffer, int64(offset) + lane) : T{});
  }
  return vector;
}

// The N elements from `by` on, of the pieces laid end to end; `by` lies inside the first piece. Registers cannot be
// indexed, so they move by halving steps.
template <int N, class T, int M, bool PACKED, class... Rest>
FUSER_INLINE Vector<T, N> shifted(int by, const Vector<T, M, PACKED>& first, const Rest&... rest) {
  constexpr int PIECE = sizeof first / 4, WANTED = N * sizeof(T) / 4, ALL = WANTED + PIECE;
  const int bytes = by * sizeof(T);
  const Vector<T, M> pieces[ALL / PIECE] = {first, rest...};
  unsigned words[ALL];
  copy_bytes<sizeof words>(words, pieces);
#pragma unroll
  for (int step = PIECE / 2; step > 0; step /= 2) {
    unsigned moved[ALL];  // in place, a known shift would become a memmove, which needs local memory
#pragma unroll
    for (int at = 0; at < ALL; ++at) moved[at] = bytes & 4 * step ? words[(at + step) % ALL] : words[at];
    copy_bytes<sizeof words>(words, moved);
  }
  if constexpr (sizeof(T) < 4) {
#pragma unroll
    for (int at = 0; at < WANTED; ++at) words[at] = funnel_shift(words[at], words[at + 1], bytes % 4 * 8);
  }
  Vector<T, N> vector;
  copy_bytes<sizeof vector>(&vector, words);
  return vector;
}

// Starts a copy of N elements into a slot of shared memory; wait_for_copies ends it.
template <int N, class T> FUSER_INLINE void copy_to_shared(int slot, int base, const T* buffer, int64 offset) {
  constexpr int BYTES = N * sizeof(T), WORD = alignof(Vector<T, N>);
  if constexpr (N == 1) {
    store_shared(slot, load(buffer, offset), base);
  } else if constexpr (BYTES < 4) {
    store_shared(slot, load_vector<N>(buffer, offset), base);
  } else {
    start_copy<BYTES, WORD>(base + slot * BYTES, address_to_read(buffer, offset, N, WORD));
  }
}

template <class T, class Index> FUSER_INLINE void prefetch(const T* buffer, Index offset, int64 span) {
  if (offset >= 0 && offset < span) prefetch_line(address_to_read(buffer, offset, 1, 1));
}

template <int N, class T> FUSER_INLINE void store_vector(T* buffer, int64 offset, const Vector<T, N>& vector) {
  constexpr int WORD = alignof(Vector<T, N>);
  copy_words<sizeof vector, WORD>(address_to_write(buffer, offset, N, WORD), &vector);
}

}  // namespace fuser
