// Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

namespace fuser {

// One half of the block for the counter (offset, position). torch lays its counters out so too, and gives each draw
// offsets of its own, so no two draws share a block. Each stream has a key of its own.
FUSER_INLINE int64 philox(int64 seed, int64 stream, int64 offset, int64 position, bool upper) {
  using Wide = unsigned long long;
  const Wide key = Wide(seed) + Wide(stream) * 0x9e3779b97f4a7c15ull;
  unsigned key0 = key, key1 = key >> 32;
  unsigned a = offset, b = Wide(offset) >> 32, c = position, d = Wide(position) >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const Wide first = Wide(0xd2511f53u) * a, second = Wide(0xcd9e8d57u) * c;
    a = second >> 32 ^ b ^ key0;
    c = first >> 32 ^ d ^ key1;
    b = second;
    d = first;
    key0 += 0x9e3779b9u;
    key1 += 0xbb67ae85u;
  }
  return upper ? Wide(d) << 32 | c : Wide(b) << 32 | a;
}

// Once lanes are unrolled, `word` is a constant, and four lanes share the work of one block.
FUSER_INLINE int64 philox_word(int64 seed, int64 stream, int64 offset, int64 position, int64 word) {
  const Unsigned<int64> half = philox(seed, stream, offset, position, word & 2);
  return word & 1 ? half >> 32 << 32 : half << 32;
}

}  // namespace fuser
