// Reductions across the threads of a block.
#pragma once

namespace fuser {

constexpr int WARP = 32;

// Combines `value` over the THREADS threads of a row, which lie STRIDE apart, and gives each the same result.
// Every thread of the block must call it. Rows that span warps need one slot of shared memory for each thread.
template <int THREADS, int STRIDE, class T, class Combine>
FUSER_INLINE T reduce_row(T value, Combine combine) {
  constexpr int SPAN = THREADS * STRIDE;
#pragma unroll
  for (int mask = STRIDE; mask < SPAN && mask < WARP; mask *= 2) value = combine(value, shuffle_xor(value, mask));
  if constexpr (SPAN > WARP) {
    constexpr int GAP = STRIDE > WARP ? STRIDE : WARP;
    const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % GAP;
    store_shared(threadIdx.x, value);
    __syncthreads();
    value = load_shared<T>(first);
#pragma unroll 4
    for (int slot = GAP; slot < SPAN; slot += GAP) value = combine(value, load_shared<T>(first + slot));
    __syncthreads();  // the next reduction writes the same slots
  }
  return value;
}

}  // namespace fuser
