// What only a GPU can do. emulated.h has the host twin of each name.
#pragma once

#define FUSER_INLINE __device__ __forceinline__
#define FUSER_COLD __device__ __noinline__

namespace fuser {

FUSER_INLINE float bits_to_float(unsigned bits) { return __uint_as_float(bits); }
FUSER_INLINE unsigned float_to_bits(float x) { return __float_as_uint(x); }
FUSER_INLINE bool sign_bit(float x) { return __float_as_int(x) < 0; }
FUSER_INLINE bool sign_bit(double x) { return __double_as_longlong(x) < 0; }

FUSER_INLINE float half_to_float(half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

FUSER_INLINE half float_to_half(float x) {
  half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

#if __CUDA_ARCH__ >= 800
#define FUSER_AMPERE_INSTRUCTIONS

FUSER_INLINE bfloat16 float_to_bfloat16(float x) {
  // The form for pairs runs on the ordinary pipeline; the single one queues behind exp and division.
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
  return {static_cast<unsigned short>(pair)};
}

FUSER_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FUSER_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Where `count` elements from `offset` lie, given that one instruction moves `alignment` bytes of them.
template <class T>
FUSER_INLINE const T* address_to_read(const T* buffer, int64 offset, int count, int alignment) {
  return buffer + offset;
}

template <class T>
FUSER_INLINE T* address_to_write(T* buffer, int64 offset, int count, int alignment) {
  return buffer + offset;
}

template <int BYTES> struct Word;
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// Copies BYTES in instructions of WORD bytes each.
template <int BYTES, int WORD>
FUSER_INLINE void copy_words(void* to, const void* from) {
  using Type = typename Word<WORD>::Type;
#pragma unroll
  for (int word = 0; word < BYTES / WORD; ++word) static_cast<Type*>(to)[word] = static_cast<const Type*>(from)[word];
}

extern __shared__ __align__(16) char shared_memory[];

template <class T>
FUSER_INLINE T load_shared(int slot) { return reinterpret_cast<T*>(shared_memory)[slot]; }

template <class T>
FUSER_INLINE void store_shared(int slot, T value) { reinterpret_cast<T*>(shared_memory)[slot] = value; }

template <class T>
FUSER_INLINE T shuffle_xor(T value, int mask) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_xor_sync(0xffffffffu, word, mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

// True for the first caller only.
FUSER_INLINE bool claim(int* flag) { return atomicCAS(flag, 0, 1) == 0; }

// For what the compiler has proved; only the emulator checks it.
FUSER_INLINE void assume(bool holds, const char* otherwise) {}

}  // namespace fuser
