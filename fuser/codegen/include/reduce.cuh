// Reductions and scans across threads.
#pragma once

namespace fuser {

constexpr int WARP = 32;

template <class T, int N> FUSER_INLINE void fill(T (&totals)[N], T value) {
#pragma unroll
  for (int at = 0; at < N; ++at) totals[at] = value;
}

// The threads that share a row: THREADS of them, STRIDE apart, in each of a cluster's BLOCKS. They combine their
// values by `in_warp`; and, if they span warps, then by `publish`, a barrier and `collect`. Every thread of the block
// must take part, and all of a row get the same result.
template <int THREADS, int STRIDE, int BLOCKS>
struct Team {
  static constexpr int SPAN = THREADS * STRIDE;
  static constexpr int ROWS = STRIDE < WARP ? STRIDE : WARP;  // side by side in one warp
  static constexpr int SLOTS = BLOCKS * SPAN / WARP * ROWS;   // of shared memory, for the rows of one span

  template <int UP_TO = SPAN, class T, class Combine>
  FUSER_MEMBER T in_warp(T value, Combine combine) {
#pragma unroll
    for (int mask = STRIDE; mask < UP_TO && mask < WARP; mask *= 2) value = combine(value, shuffle_xor(value, mask));
    return value;
  }

  template <class T>
  FUSER_MEMBER void publish(T value, int base) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if constexpr (BLOCKS == 1) {
      if (lane < ROWS) store_shared(warp * ROWS + lane, value, base);
    } else {
      // Each block gets its own copy, so that none has to outlive the barrier for the others to read it.
      if (lane < BLOCKS) store_in_cluster(lane, blockIdx.x % BLOCKS * (SPAN / WARP) + warp, value, base);
    }
  }

  template <class T, class Combine>
  FUSER_MEMBER T collect(int base, Combine combine) {
    constexpr int STEP = STRIDE > WARP ? STRIDE : SLOTS < WARP ? SLOTS : WARP;
    const int first = threadIdx.x / SPAN * SLOTS + threadIdx.x % STEP;
    T value = load_shared<T>(first, base);
#pragma unroll 8
    for (int slot = STEP; slot < SLOTS; slot += STEP) value = combine(value, load_shared<T>(first + slot, base));
    return in_warp<SLOTS>(value, combine);
  }

  // Returns `carry` combined with the values of the threads before this one, and moves `carry` past them all.
  template <class T, class Combine>
  FUSER_MEMBER T scan(T value, T& carry, T identity, int base, Combine combine) {
    static_assert(BLOCKS == 1 && (STRIDE == 1 || THREADS == 1));
    T before = identity;
#pragma unroll
    for (int mask = 1; mask < THREADS && mask < WARP; mask *= 2) {
      const T other = shuffle_xor(value, mask);
      if (threadIdx.x & mask) before = combine(other, before);
      value = combine(value, other);
    }
    T earlier = carry;
    if constexpr (THREADS > WARP) {
      const int first = threadIdx.x / THREADS * SLOTS;
      publish(value, base);
      __syncthreads();
      for (int warp = first; warp < first + SLOTS; ++warp) {
        if (warp == threadIdx.x / WARP) earlier = carry;
        carry = combine(carry, load_shared<T>(warp, base));
      }
      __syncthreads();  // the next turn writes the same slots
    } else {
      carry = combine(carry, value);
    }
    return combine(earlier, before);
  }
};

// A team of any number of whole warps, or of a power of two of threads in one. That need not be known until the launch.
struct FittedTeam : Team<WARP, 1, 1> {
  template <class T, class Combine>
  FUSER_MEMBER T in_warp(T value, int threads, Combine combine) {
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2) {
      const T other = shuffle_xor(value, mask);
      if (mask < threads) value = combine(value, other);
    }
    return value;
  }

  // `part` is this thread's number in its team.
  template <class T, class Combine>
  FUSER_MEMBER T collect(int base, unsigned threads, unsigned part, T identity, Combine combine) {
    const unsigned warps = threads / WARP, lane = threadIdx.x % WARP;
    const T value = lane < warps ? load_shared<T>((threadIdx.x - part) / WARP + lane, base) : identity;
    return in_warp(value, WARP, combine);
  }
};

}  // namespace fuser
