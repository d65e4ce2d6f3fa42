// Casts, and the helpers that the op table's expressions name. None of them traps, whatever its operands:
// kernels also compute on the placeholder values of elements that a predicate then discards.
#pragma once

namespace fuser {

template <class T> struct UnsignedOf;
template <> struct UnsignedOf<int> { using Type = unsigned; };
template <> struct UnsignedOf<int64> { using Type = unsigned long long; };
template <class T> using Unsigned = typename UnsignedOf<T>::Type;

FUSER_INLINE float infinity() { return bits_to_float(0x7f800000u); }
FUSER_INLINE float not_a_number() { return bits_to_float(0x7fffffffu); }

#ifndef FUSER_AMPERE_INSTRUCTIONS
FUSER_INLINE bfloat16 float_to_bfloat16(float x) {
  const unsigned bits = float_to_bits(x);
  return {static_cast<unsigned short>(x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
}
#endif

template <class T> FUSER_INLINE T widened(T x) { return x; }
FUSER_INLINE float widened(half x) { return half_to_float(x); }
FUSER_INLINE float widened(bfloat16 x) { return bits_to_float(unsigned(x.bits) << 16); }
FUSER_INLINE float widened(float8_e4m3 x) { return e4m3_to_float(x); }
FUSER_INLINE float widened(float8_e5m2 x) { return e5m2_to_float(x); }

template <class To> struct As {};
template <class To, class From> FUSER_INLINE To converted(From x, As<To>) { return static_cast<To>(x); }
// By way of int64, as in torch: a GPU would stop a negative float at 0.
template <class From> FUSER_INLINE uint8 converted(From x, As<uint8>) { return uint8(int64(x)); }
template <class From> FUSER_INLINE half converted(From x, As<half>) { return float_to_half(float(x)); }
template <class From> FUSER_INLINE bfloat16 converted(From x, As<bfloat16>) { return float_to_bfloat16(float(x)); }
template <class From> FUSER_INLINE float8_e4m3 converted(From x, As<float8_e4m3>) { return float_to_e4m3(float(x)); }
template <class From> FUSER_INLINE float8_e5m2 converted(From x, As<float8_e5m2>) { return float_to_e5m2(float(x)); }
template <class T, class From> FUSER_INLINE complex<T> converted(From x, As<complex<T>>) { return {T(x), 0}; }

template <class To, class T> FUSER_INLINE To from_complex(complex<T> z, As<To> to) { return converted(z.re, to); }
template <class T> FUSER_INLINE bool from_complex(complex<T> z, As<bool>) { return z.re != 0 || z.im != 0; }
template <class U, class T> FUSER_INLINE complex<U> from_complex(complex<T> z, As<complex<U>>) {
  return {U(z.re), U(z.im)};
}

template <class To, class From> FUSER_INLINE To cast(From x) { return converted(widened(x), As<To>{}); }
template <class To, class T> FUSER_INLINE To cast(complex<T> z) { return from_complex(z, As<To>{}); }

FUSER_INLINE double inverse(double x) { return 1 / x; }

// Both give NaN if either operand is NaN.
template <class T> FUSER_INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FUSER_INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

// A negative float's magnitude counts backwards. As integers, ranks then compare as the floats do, and NaN is last.
FUSER_INLINE int turned_if_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
FUSER_INLINE int rank_of(float x) { return turned_if_negative(float_to_bits(x != x ? not_a_number() : x)); }
FUSER_INLINE float float_of_rank(int rank) { return bits_to_float(turned_if_negative(rank)); }

// From the nearer end, so that weights 0 and 1 give the ends exactly.
template <class T> FUSER_INLINE T lerp(T start, T end, T weight) {
  return fabs(weight) < T(0.5) ? multiply_add(weight, end - start, start) : multiply_add(weight - 1, end - start, end);
}

// Random bits as a float or a double from 0 to just below 1.
template <class T> FUSER_INLINE T unit_interval(int64 bits) {
  constexpr int DIGITS = sizeof(T) == 4 ? 24 : 53;
  return T(Unsigned<int64>(bits) >> (64 - DIGITS)) * (T(1) / (1LL << DIGITS));
}

template <class T> FUSER_INLINE T wrapping_add(T a, T b) { return Unsigned<T>(a) + Unsigned<T>(b); }
template <class T> FUSER_INLINE T wrapping_sub(T a, T b) { return Unsigned<T>(a) - Unsigned<T>(b); }
template <class T> FUSER_INLINE T wrapping_mul(T a, T b) { return Unsigned<T>(a) * Unsigned<T>(b); }
template <class T> FUSER_INLINE T wrapping_neg(T a) { return wrapping_sub(T(0), a); }

// Dividing the lowest integer by -1 overflows, and traps on some hosts as dividing by zero does.
template <class T> FUSER_INLINE T int_div(T a, T b) { return b == 0 ? 0 : b == -1 ? wrapping_neg(a) : a / b; }
template <class T> FUSER_INLINE T int_mod(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }

// Turns a remainder with the dividend's sign into one with the divisor's.
template <class T> FUSER_INLINE T with_sign_of_divisor(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

template <class T> FUSER_INLINE T int_pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  T result = 1;
  for (; exponent; exponent >>= 1, base = wrapping_mul(base, base)) {
    if (exponent & 1) result = wrapping_mul(result, base);
  }
  return result;
}

template <class T> FUSER_INLINE T int_gcd(T a, T b) {
  Unsigned<T> x = a < 0 ? wrapping_neg(a) : a, y = b < 0 ? wrapping_neg(b) : b;
  while (y) {
    const Unsigned<T> rest = x % y;
    x = y;
    y = rest;
  }
  return x;
}

template <class T> FUSER_INLINE bool oversized(T count) { return Unsigned<T>(count) >= 8 * sizeof(T); }
template <class T> FUSER_INLINE T shift_left(T a, T count) { return oversized(count) ? 0 : Unsigned<T>(a) << count; }
template <class T> FUSER_INLINE T shift_right(T a, T count) { return oversized(count) ? -T(a < 0) : a >> count; }
template <class T> FUSER_INLINE T shift_right_logical(T a, T count) {
  return oversized(count) ? 0 : Unsigned<T>(a) >> count;
}

}  // namespace fuser
