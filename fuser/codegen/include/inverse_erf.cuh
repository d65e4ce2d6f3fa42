// The inverse error functions, which CUDA's math library has and the host's lacks.
#pragma once

#ifndef __CUDACC__
extern "C" {
long double erfcl(long double) noexcept;
long double expl(long double) noexcept;
long double logl(long double) noexcept;
}

namespace fuser {

constexpr double HALF_ROOT_PI = 0.886226925452758014;

// Newton's method on erf, for a `y` of at most a half.
FUSER_INLINE double erfinv_near_zero(double y) {
  double x = y * HALF_ROOT_PI;
  for (int step = 0; step < 5 && y != 0; ++step) x -= (erf(x) - y) * exp(x * x) * HALF_ROOT_PI;
  return x;
}

// Newton's method on the logarithm of erfc, which is nearly a parabola, for a `y` of at most a half.
FUSER_INLINE double erfcinv_near_zero(double y) {
  if (!(y > 0)) return y == 0 ? infinity() : not_a_number();
  long double x = sqrt(-log(y));
  for (int step = 0; step < 6; ++step) {
    const long double tail = erfcl(x);
    x += logl(tail / y) * tail * expl(x * x) * HALF_ROOT_PI;
  }
  return x;
}

FUSER_INLINE double erfinv(double y) {
  return fabs(y) <= 0.5 ? erfinv_near_zero(y) : copysign(erfcinv_near_zero(1 - fabs(y)), y);
}

FUSER_INLINE double erfcinv(double y) { return y < 0.5 ? erfcinv_near_zero(y) : erfinv(1 - y); }
FUSER_INLINE float erfinvf(float y) { return erfinv(y); }
FUSER_INLINE float erfcinvf(float y) { return erfcinv(y); }

}  // namespace fuser
#endif
