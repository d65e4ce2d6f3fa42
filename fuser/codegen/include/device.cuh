// What only a GPU can do. emulated.h has the host twin of each name.
#pragma once

#define FUSER_INLINE __device__ __forceinline__
#define FUSER_MEMBER static FUSER_INLINE
#define FUSER_COLD __device__ __noinline__

namespace fuser {

FUSER_INLINE float bits_to_float(unsigned bits) { return __uint_as_float(bits); }
FUSER_INLINE unsigned float_to_bits(float x) { return __float_as_uint(x); }
FUSER_INLINE unsigned joined_halves(unsigned low, unsigned high) { return __byte_perm(low, high, 0x5410); }
FUSER_INLINE bool sign_bit(float x) { return __float_as_int(x) < 0; }
FUSER_INLINE bool sign_bit(double x) { return __double_as_longlong(x) < 0; }

// Within one step of the exact value. A true division has a branch, which keeps a thread's elements from overlapping.
FUSER_INLINE float inverse(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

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

FUSER_INLINE unsigned narrowed_pair(float low, float high, bfloat16) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUSER_INLINE unsigned narrowed_pair(float low, float high, half) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The form for pairs runs on the ordinary pipeline; the single one queues behind exp and division.
FUSER_INLINE bfloat16 float_to_bfloat16(float x) {
  return {static_cast<unsigned short>(narrowed_pair(x, 0.0f, bfloat16{}))};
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

// These round the same way wherever they stand, which the compiler need not do with `a * b + c`.
FUSER_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
FUSER_INLINE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
FUSER_INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
FUSER_INLINE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }

// Where `count` elements from `offset` lie, given that one instruction moves `alignment` bytes of them.
template <class T>
FUSER_INLINE const T* address_to_read(const T* buffer, int64 offset, int count, int alignment) {
#ifdef FUSER_WHOLE_ADDRESSES
  // This takes off nothing, but keeps the assembler from moving a constant into the load: see runtime/nvrtc.py.
  const char* address = reinterpret_cast<const char*>(buffer + offset);
  if (count > 1) return reinterpret_cast<const T*>(address - (reinterpret_cast<int64>(address) & (alignment - 1)));
#endif
  return buffer + offset;
}

template <class T>
FUSER_INLINE T* address_to_write(T* buffer, int64 offset, int count, int alignment) {
  return buffer + offset;
}

template <class T>
FUSER_INLINE T* address_to_combine(T* buffer, int64 offset, int count, int alignment) {
  return buffer + offset;
}

template <class T> FUSER_INLINE void atomic_add(T* address, T value) { atomicAdd(address, value); }

FUSER_INLINE void atomic_add(int64* address, int64 value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(address), static_cast<unsigned long long>(value));
}

template <int N> FUSER_INLINE void atomic_add_floats(float* address, const float* x) {
#if __CUDA_ARCH__ >= 900
  const auto to = __cvta_generic_to_global(address);
  if constexpr (N == 2) asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[1]));
  else asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
#else
#pragma unroll
  for (int lane = 0; lane < N; ++lane) atomicAdd(address + lane, x[lane]);
#endif
}

template <class T> FUSER_INLINE T exchange(T* address, T value) { return atomicExch(address, value); }

// Returns whether it swapped, and sets `expected` to what it found.
template <class T> FUSER_INLINE bool compare_and_swap(T* address, T& expected, T wanted) {
  const T before = expected;
  return (expected = atomicCAS(address, before, wanted)) == before;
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

template <int BYTES>
FUSER_INLINE void copy_bytes(void* to, const void* from) { memcpy(to, from, BYTES); }

extern __shared__ __align__(16) char shared_memory[];

// Slots are counted from `base` bytes on, and are at least a word wide.
template <class T>
FUSER_INLINE T* shared_slot(int slot, int base) {
  return reinterpret_cast<T*>(shared_memory + base + slot * int(sizeof(T) < 4 ? 4 : sizeof(T)));
}

template <class T>
FUSER_INLINE T load_shared(int slot, int base = 0) {
  T value;
  if constexpr (alignof(T) == 1) copy_bytes<sizeof(T)>(&value, shared_slot<T>(slot, base));
  else copy_words<sizeof(T), alignof(T)>(&value, shared_slot<T>(slot, base));
  return value;
}

template <class T>
FUSER_INLINE void store_shared(int slot, T value, int base = 0) { *shared_slot<T>(slot, base) = value; }

template <int BYTES, int WORD>
FUSER_INLINE void start_copy(int shared_offset, const void* from) {
#if __CUDA_ARCH__ >= 800
  const unsigned to = __cvta_generic_to_shared(shared_memory + shared_offset);
#pragma unroll
  for (int at = 0; at < BYTES; at += WORD) {
    const char* word = static_cast<const char*>(from) + at;
    if constexpr (WORD == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(word));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to + at), "l"(word), "n"(WORD));
  }
#else
  copy_words<BYTES, WORD>(shared_memory + shared_offset, from);
#endif
}

FUSER_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

FUSER_INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#if __CUDA_ARCH__ >= 900
#define FUSER_CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)

// A kernel may be launched as the blocks of the one before it end. This waits until their writes can be seen.
FUSER_INLINE void await_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A block may store in another's shared memory only once that block has started: `await_cluster` waits until all
// have passed `start_cluster`.
FUSER_INLINE void start_cluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }
FUSER_INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
FUSER_INLINE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <class T>
FUSER_INLINE void store_in_cluster(unsigned block, int slot, T value, int base) {
  T* address;
  asm("mapa.u64 %0, %1, %2;" : "=l"(address) : "l"(shared_slot<T>(slot, base)), "r"(block));
  *address = value;
}
#else
FUSER_INLINE void await_last_kernel() {}

// No plan for such a device has clusters. These only let any kernel's text be compiled for it.
#define FUSER_CLUSTER(blocks)
FUSER_INLINE void start_cluster() { __trap(); }
FUSER_INLINE void await_cluster() {}
FUSER_INLINE void cluster_barrier() {}
template <class T> FUSER_INLINE void store_in_cluster(unsigned block, int slot, T value, int base) {}
#endif

FUSER_INLINE unsigned funnel_shift(unsigned low, unsigned high, int bits) { return __funnelshift_r(low, high, bits); }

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

// The compiler knows nothing of the result.
template <class Index> FUSER_INLINE Index opaque(Index value) {
  if constexpr (sizeof(Index) == 4) asm("" : "+r"(value));
  else asm("" : "+l"(value));
  return value;
}

// For what the compiler has proved; only the emulator checks it.
FUSER_INLINE void assume(bool holds, const char* otherwise) {}

}  // namespace fuser
