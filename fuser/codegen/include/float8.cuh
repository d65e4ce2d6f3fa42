// Conversions between float and the two 8-bit floats. They round to nearest, ties to even.
#pragma once

namespace fuser {

// The magnitude bits of the float8 nearest to `size`, a float's magnitude bits, as if its exponent had no upper end.
template <int MANTISSA, int BIAS> FUSER_INLINE unsigned float8_magnitude(unsigned size) {
  constexpr unsigned DROPPED = 23 - MANTISSA, REBIAS = (127 - BIAS) << 23;
  if (size < REBIAS + (1 << 23)) return rintf(bits_to_float(size) * (1 << (BIAS - 1 + MANTISSA)));  // a subnormal
  return (size - REBIAS + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
}

// With no infinity to overflow to, it stops at 448.
FUSER_INLINE float8_e4m3 float_to_e4m3(float x) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return {uint8(pair)};
#else
  const unsigned bits = float_to_bits(x), size = float8_magnitude<3, 7>(bits & 0x7fffffffu);
  return {uint8((bits >> 24 & 0x80u) | (x != x ? 0x7fu : size < 0x7eu ? size : 0x7eu))};
#endif
}

FUSER_INLINE float8_e5m2 float_to_e5m2(float x) {
  const unsigned bits = float_to_bits(x), size = float8_magnitude<2, 15>(bits & 0x7fffffffu);
  return {uint8((bits >> 24 & 0x80u) | (x != x ? 0x7fu : size < 0x7cu ? size : 0x7cu))};
}

// Its bits fit a half's, whose exponent is biased by 8 more.
FUSER_INLINE float e4m3_to_float(float8_e4m3 x) {
  const unsigned size = x.bits & 0x7fu, wide = size == 0x7fu ? 0x7fffu : (x.bits & 0x80u) << 8 | size << 7;
  return half_to_float({static_cast<unsigned short>(wide)}) * 256;
}

FUSER_INLINE float e5m2_to_float(float8_e5m2 x) { return half_to_float({static_cast<unsigned short>(x.bits << 8)}); }

}  // namespace fuser
