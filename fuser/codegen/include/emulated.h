// The host twin of device.cuh, and the part of CUDA that kernels use. The checks are in runtime/emulator.cpp.
#pragma once

#define __global__
#define __launch_bounds__(...)
#define FUSER_CLUSTER(blocks)
#define FUSER_INLINE static inline
#define FUSER_MEMBER static inline
#define FUSER_COLD static inline

extern "C" {
struct FuserDim { unsigned x; };
extern FuserDim fuser_thread, fuser_block, fuser_grid;
void* fuser_access(const void* buffer, long long offset, int count, int alignment, bool write);
void* fuser_combine(const void* buffer, long long offset, int count, int alignment);
void* fuser_shared(int offset, int size, bool write);
void* fuser_shared_of(int block, int offset, int size);
void* fuser_shared_later(int offset, int size);
void fuser_wait_for_copies();
void fuser_shuffle_xor(void* value, int size, int mask);
void fuser_barrier();
void fuser_arrive();
void fuser_wait();
void fuser_fail(const char* what);

// As in CUDA, the plain name takes floats too.
#define FUSER_UNARY(name) double name(double) noexcept; float name##f(float) noexcept; \
  extern "C++" inline float name(float x) { return name##f(x); }
#define FUSER_BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept; \
  extern "C++" inline float name(float x, float y) { return name##f(x, y); }
FUSER_UNARY(acos) FUSER_UNARY(acosh) FUSER_UNARY(asin) FUSER_UNARY(asinh) FUSER_UNARY(atan) FUSER_UNARY(atanh)
FUSER_UNARY(cbrt) FUSER_UNARY(ceil) FUSER_UNARY(cos) FUSER_UNARY(cosh) FUSER_UNARY(erf) FUSER_UNARY(erfc)
FUSER_UNARY(exp) FUSER_UNARY(exp2) FUSER_UNARY(expm1) FUSER_UNARY(fabs) FUSER_UNARY(floor) FUSER_UNARY(lgamma)
FUSER_UNARY(log) FUSER_UNARY(log10) FUSER_UNARY(log1p) FUSER_UNARY(log2) FUSER_UNARY(rint) FUSER_UNARY(sin)
FUSER_UNARY(sinh) FUSER_UNARY(sqrt) FUSER_UNARY(tan) FUSER_UNARY(tanh) FUSER_UNARY(tgamma) FUSER_UNARY(trunc)
FUSER_BINARY(atan2) FUSER_BINARY(copysign) FUSER_BINARY(fmod) FUSER_BINARY(hypot) FUSER_BINARY(nextafter)
FUSER_BINARY(pow)
// The rest of C99's, so that a new op can use any.
FUSER_UNARY(logb) FUSER_UNARY(nearbyint) FUSER_UNARY(round)
FUSER_BINARY(fdim) FUSER_BINARY(fmax) FUSER_BINARY(fmin) FUSER_BINARY(remainder)
}

#define threadIdx fuser_thread
#define blockIdx fuser_block
#define gridDim fuser_grid

namespace fuser {

FUSER_INLINE void __syncthreads() { fuser_barrier(); }
FUSER_INLINE void __threadfence_system() {}
FUSER_INLINE double rsqrt(double x) { return 1 / sqrt(x); }
FUSER_INLINE float rsqrtf(float x) { return 1 / sqrt(double(x)); }

FUSER_INLINE float inverse(float x) { return 1 / x; }
template <class T> FUSER_INLINE T rounded_product(T a, T b) { return a * b; }
template <class T> FUSER_INLINE T multiply_add(T a, T b, T c) { return a * b + c; }

FUSER_INLINE float bits_to_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
FUSER_INLINE unsigned float_to_bits(float x) { return __builtin_bit_cast(unsigned, x); }
FUSER_INLINE unsigned joined_halves(unsigned low, unsigned high) { return (low & 0xffffu) | high << 16; }
FUSER_INLINE bool sign_bit(float x) { return __builtin_bit_cast(int, x) < 0; }
FUSER_INLINE bool sign_bit(double x) { return __builtin_bit_cast(int64, x) < 0; }

FUSER_INLINE float half_to_float(half x) {
  const unsigned sign = (x.bits & 0x8000u) << 16, rest = (x.bits & 0x7fffu) << 13;
  // Scaling moves the exponent from half's bias to float's, and normalizes subnormals on the way.
  const unsigned size = rest >= 0x0f800000u ? rest | 0x7f800000u : float_to_bits(bits_to_float(rest) * 0x1p112f);
  return bits_to_float(sign | size);
}

FUSER_INLINE half float_to_half(float x) {
  const unsigned sign = float_to_bits(x) >> 16 & 0x8000u, size = float_to_bits(x) & 0x7fffffffu;
  unsigned rounded;
  if (size > 0x7f800000u) rounded = 0x7fffu;
  else if (size >= 0x47800000u) rounded = 0x7c00u;
  else if (size < 0x38800000u) rounded = rintf(bits_to_float(size) * 0x1p24f);  // a subnormal counts units of 2^-24
  else rounded = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
  return {static_cast<unsigned short>(sign | rounded)};
}

// A kernel's buffer arguments point at the emulator's records of them, so no access can skip the checks.
template <class T>
FUSER_INLINE const T* address_to_read(const T* buffer, int64 offset, int count, int alignment) {
  return static_cast<const T*>(fuser_access(buffer, offset, count, alignment, false));
}

template <class T>
FUSER_INLINE T* address_to_write(T* buffer, int64 offset, int count, int alignment) {
  return static_cast<T*>(fuser_access(buffer, offset, count, alignment, true));
}

template <class T>
FUSER_INLINE T* address_to_combine(T* buffer, int64 offset, int count, int alignment) {
  return static_cast<T*>(fuser_combine(buffer, offset, count, alignment));
}

// No other thread runs meanwhile.
template <class T> FUSER_INLINE void atomic_add(T* address, T value) { *address += value; }
FUSER_INLINE float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
FUSER_INLINE void atomic_add(float* address, float value) { *address = flushed(flushed(*address) + flushed(value)); }

template <int N> FUSER_INLINE void atomic_add_floats(float* address, const float* x) {
  for (int lane = 0; lane < N; ++lane) atomic_add(address + lane, x[lane]);
}

inline thread_local bool was_overtaken;

template <class T> FUSER_INLINE T exchange(T* address, T value) {
  was_overtaken = false;
  const T found = *address;
  *address = value;
  return found;
}

// Every third thread fails once, as if another had come first.
template <class T> FUSER_INLINE bool compare_and_swap(T* address, T& expected, T wanted) {
  const bool swaps = *address == expected && (was_overtaken || threadIdx.x % 3);
  was_overtaken = !swaps;
  expected = swaps ? exchange(address, wanted) : *address;
  return swaps;
}

template <int BYTES, int WORD>
FUSER_INLINE void copy_words(void* to, const void* from) {
  static_assert(WORD <= 16, "no GPU moves so wide a word");
  __builtin_memcpy(to, from, BYTES);
}

template <int BYTES>
FUSER_INLINE void copy_bytes(void* to, const void* from) { __builtin_memcpy(to, from, BYTES); }

template <class T>
FUSER_INLINE int shared_offset(int slot, int base) {
  if (base % alignof(T)) fuser_fail("misaligned access to shared memory");
  return base + slot * int(sizeof(T) < 4 ? 4 : sizeof(T));
}

template <class T>
FUSER_INLINE T load_shared(int slot, int base = 0) {
  return *static_cast<T*>(fuser_shared(shared_offset<T>(slot, base), sizeof(T), false));
}

template <class T>
FUSER_INLINE void store_shared(int slot, T value, int base = 0) {
  *static_cast<T*>(fuser_shared(shared_offset<T>(slot, base), sizeof(T), true)) = value;
}

template <int BYTES, int WORD>
FUSER_INLINE void start_copy(int offset, const void* from) {
  if (offset % WORD) fuser_fail("misaligned copy to shared memory");
  __builtin_memcpy(fuser_shared_later(offset, BYTES), from, BYTES);
}

FUSER_INLINE void wait_for_copies() { fuser_wait_for_copies(); }
FUSER_INLINE void prefetch_line(const void* address) {}

FUSER_INLINE void await_last_kernel() {}
FUSER_INLINE void start_cluster() { fuser_arrive(); }
FUSER_INLINE void await_cluster() { fuser_wait(); }
FUSER_INLINE void cluster_barrier() { fuser_arrive(), fuser_wait(); }

template <class T>
FUSER_INLINE void store_in_cluster(unsigned block, int slot, T value, int base) {
  *static_cast<T*>(fuser_shared_of(block, shared_offset<T>(slot, base), sizeof(T))) = value;
}

FUSER_INLINE unsigned funnel_shift(unsigned low, unsigned high, int bits) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> bits;
}

template <class T>
FUSER_INLINE T shuffle_xor(T value, int mask) {
  fuser_shuffle_xor(&value, sizeof(T), mask);
  return value;
}

FUSER_INLINE bool claim(int* flag) { return *flag ? false : (*flag = 1); }

template <class Index> FUSER_INLINE Index opaque(Index value) { return value; }

FUSER_INLINE void assume(bool holds, const char* otherwise) {
  if (!holds) fuser_fail(otherwise);
}

}  // namespace fuser
