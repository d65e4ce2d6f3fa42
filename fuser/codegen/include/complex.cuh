// Complex arithmetic and functions. The functions have their branch cuts where C has them.
// At infinities and NaNs they follow C too (its Annex G), as torch does. The inverse ones follow Kahan, "Branch Cuts for
// Complex Elementary Functions".
#pragma once

namespace fuser {

template <class T> FUSER_INLINE complex<T> make_complex(T re, T im) { return {re, im}; }
template <class T> FUSER_INLINE bool operator==(complex<T> a, complex<T> b) { return a.re == b.re && a.im == b.im; }
template <class T> FUSER_INLINE bool operator!=(complex<T> a, complex<T> b) { return !(a == b); }
template <class T> FUSER_INLINE complex<T> operator-(complex<T> z) { return {-z.re, -z.im}; }
template <class T> FUSER_INLINE complex<T> operator+(complex<T> a, complex<T> b) { return {a.re + b.re, a.im + b.im}; }
template <class T> FUSER_INLINE complex<T> operator-(complex<T> a, complex<T> b) { return {a.re - b.re, a.im - b.im}; }

template <class T> FUSER_INLINE complex<T> operator*(complex<T> a, complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Smith's way, which squares nothing and so overflows only where the quotient does.
template <class T> FUSER_INLINE complex<T> operator/(complex<T> a, complex<T> b) {
  if (b.re == 0 && b.im == 0) return {a.re / T(0), a.im / T(0)};
  if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  const T ratio = b.im / b.re, size = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / size, (a.im - a.re * ratio) / size};
}

// These are templates so that a kernel without complex numbers does not pay for compiling them. Inlined for
// each lane, they would take NVRTC seconds apiece.
#define FUSER_COMPLEX(name) \
  template <class T, class Z = complex<T>> FUSER_COLD complex<T> complex_##name(complex<T> z)

constexpr double HALF_PI = 1.57079632679489662;

template <class T> FUSER_INLINE complex<double> in_double(complex<T> z) { return {z.re, z.im}; }
template <class T> FUSER_INLINE complex<T> scaled(complex<T> z, double by) { return {z.re * T(by), z.im * T(by)}; }
template <class Z> FUSER_INLINE Z swapped(Z z) { return {z.im, z.re}; }

template <class T> FUSER_INLINE bool is_infinite(T x) { return fabs(x) == infinity(); }
template <class T> FUSER_INLINE bool is_infinite(complex<T> z) { return is_infinite(z.re) || is_infinite(z.im); }
template <class T> FUSER_INLINE bool is_finite(T x) { return fabs(x) < infinity(); }
// A product in which an exact zero wins over an infinity or a NaN.
template <class T> FUSER_INLINE T times(T a, T b) {
  return is_finite(a * b) || (a != 0 && b != 0) ? a * b : (a == 0 ? a : b) * (a < 0 || b < 0 ? -1 : 1);
}

template <class T> using Analytic = complex<T>(complex<T>);

// Whether its cube is a normal float, or 0.
FUSER_INLINE bool is_moderate(float x) { return fabs(x) < 1e10f && (fabs(x) > 1e-10f || x == 0); }

// A ComplexFloat goes to double only where a part is extreme, or the result in float is not finite. Callers name one
// template twice, for its two instances.
template <class T> FUSER_INLINE complex<T> analytic(complex<T> z, Analytic<T>* function, Analytic<double>* wide) {
  if constexpr (sizeof(T) < sizeof(double)) {
    if (is_moderate(z.re) && is_moderate(z.im)) {
      if (const complex<T> result = function(z); is_finite(result.re + result.im)) return result;
    }
  }
  const complex<double> result = wide(in_double(z));
  return {T(result.re), T(result.im)};
}

// (a cos(z.im), b sin(z.im)), for sizes that come from z.re. If that is infinite, so is the result, at whatever angle.
template <class T> FUSER_INLINE complex<T> turned(T a, T b, complex<T> z) {
  return {is_infinite(z.re) && !is_finite(z.im) ? a : times(a, cos(z.im)), times(b, sin(z.im))};
}

FUSER_COMPLEX(exp) {
  const T size = is_finite(z.im) || is_infinite(z.re) ? exp(z.re) : not_a_number();
  return turned(size, size, z);
}

FUSER_COMPLEX(expm1) {
  const T half_sine = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, exp(z.re) * sin(z.im)};
}

// Near the unit circle, the rounding of a size could be all of its logarithm.
template <class T> FUSER_INLINE T log_of_size(complex<T> z) {
  const double large = fmax(fabs(z.re), fabs(z.im)), small = fmin(fabs(z.re), fabs(z.im));  // their terms cancel
  if constexpr (sizeof(T) < sizeof(double)) {  // without a branch; `analytic` sees to squares that a float cannot hold
    const T square = large * large + small * small, lost = (large * large - square) + small * small;
    return (log(square) + (square > T(0.5) && square < 2 ? lost * (2 - square) : 0)) / 2;  // about lost / square
  } else {
    const T size = hypot(z.re, z.im);
    return size > 0.75 && size < 2 ? log1p((large - 1) * (large + 1) + small * small) / 2 : log(size);
  }
}

FUSER_COMPLEX(log) { return {log_of_size(z), atan2(z.im, z.re)}; }

FUSER_COMPLEX(log1p) {
  const Z plain = complex_log(Z{1 + z.re, z.im});
  return hypot(z.re, z.im) < T(0.5) ? Z{log1p(z.re * (2 + z.re) + z.im * z.im) / 2, plain.im} : plain;
}

FUSER_COMPLEX(sqrt) {
  if (is_infinite(z.im)) return {infinity(), z.im};
  const T root = sqrt(fabs(z.re) / 2 + hypot(z.re, z.im) / 2), other = root == 0 ? z.im : z.im / root / 2;
  return z.re >= 0 ? Z{root, other} : Z{fabs(other), copysign(root, z.im)};
}

FUSER_COMPLEX(tanh) {
  if (is_infinite(z.re) && !is_finite(z.im)) return {copysign(T(1), z.re), 0};
  if (z.im == 0 || !is_finite(z.im)) return {z.im == 0 ? tanh(z.re) : z.im * 0, z.im * 0};
  if (fabs(z.re) > 22) return {copysign(T(1), z.re), 4 * sin(z.im) * cos(z.im) * exp(-2 * fabs(z.re))};
  const T t = tan(z.im), s = sinh(z.re), b = 1 + t * t, divisor = 1 + b * s * s;
  return {b * sqrt(1 + s * s) * s / divisor, t / divisor};
}

FUSER_COMPLEX(asin) {
  if (is_infinite(z)) return {atan2(z.re, fabs(z.im)), copysign(T(infinity()), z.im)};
  const Z a = complex_sqrt(Z{1 - z.re, -z.im}), b = complex_sqrt(Z{1 + z.re, z.im});
  return {z.re == 0 ? z.re : atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}

FUSER_COMPLEX(acos) {
  if (is_infinite(z)) return {atan2(fabs(z.im), z.re), copysign(T(infinity()), -z.im)};
  const Z a = complex_sqrt(Z{1 - z.re, -z.im}), b = complex_sqrt(Z{1 + z.re, z.im});
  return {z.re == 0 ? T(HALF_PI) : 2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}

FUSER_COMPLEX(acosh) {
  const Z angle = complex_acos(z);
  return {fabs(angle.im), copysign(angle.re, z.im)};
}

FUSER_COMPLEX(atanh) {
  if (is_infinite(z)) return {copysign(T(0), z.re), z.im != z.im ? z.im : copysign(T(HALF_PI), z.im)};
  const T x = fabs(z.re), gap = (1 - x) * (1 - x) + z.im * z.im, most = sizeof(T) < sizeof(double) ? 1e30 : 1e100;
  if (gap > 1 / most && gap < most) {  // no square has overflowed or vanished
    return {copysign(log1p(4 * x / gap) / 4, z.re), atan2(2 * z.im, (1 - x) * (1 + x) - z.im * z.im) / 2};
  }
  const Z twice = complex_log1p(z) - complex_log1p(-z);
  return {z.re == 0 ? z.re : twice.re / 2, twice.im / 2};
}

FUSER_COMPLEX(exp2) { return complex_exp(scaled(z, 0.693147180559945309)); }
FUSER_COMPLEX(log2) { return scaled(complex_log(z), 1.44269504088896341); }
FUSER_COMPLEX(log10) { return scaled(complex_log(z), 0.434294481903251828); }
// An infinity's inverse is 0 even where both its parts are infinite, as in these two of torch's CUDA kernels.
FUSER_COMPLEX(inverse) { return is_infinite(z) ? Z{} : Z{1, 0} / z; }
FUSER_COMPLEX(rsqrt) { return complex_inverse(complex_sqrt(z)); }
FUSER_COMPLEX(sigmoid) { return complex_inverse(Z{1, 0} + complex_exp(-z)); }
FUSER_COMPLEX(silu) { return z * complex_sigmoid(z); }
FUSER_COMPLEX(sinh) { return turned(sinh(z.re), cosh(z.re), z); }
FUSER_COMPLEX(cosh) { return turned(cosh(z.re), sinh(z.re), z); }
FUSER_COMPLEX(cos) { return complex_cosh(Z{-z.im, z.re}); }
FUSER_COMPLEX(sin) { return swapped(complex_sinh(swapped(z))); }
FUSER_COMPLEX(tan) { return swapped(complex_tanh(swapped(z))); }
FUSER_COMPLEX(asinh) { return swapped(complex_asin(swapped(z))); }
FUSER_COMPLEX(atan) { return swapped(complex_atanh(swapped(z))); }

#undef FUSER_COMPLEX

template <class Z> FUSER_COLD Z complex_pow(Z base, Z exponent) {
  if (exponent == Z{}) return {1, 0};
  return base == Z{} && exponent.re > 0 ? Z{} : complex_exp(exponent * complex_log(base));
}

}  // namespace fuser
