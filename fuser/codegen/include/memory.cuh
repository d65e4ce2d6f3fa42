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

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T lanes[N];
};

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

template <int N, class T> FUSER_INLINE void store_vector(T* buffer, int64 offset, const Vector<T, N>& vector) {
  constexpr int WORD = alignof(Vector<T, N>);
  copy_words<sizeof vector, WORD>(address_to_write(buffer, offset, N, WORD), &vector);
}

}  // namespace fuser
