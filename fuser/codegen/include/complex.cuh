// Complex arithmetic and functions. The functions work in double, with their branch cuts where C has them.
// The inverse ones follow Kahan, "Branch Cuts for Complex Elementary Functions".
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
  if (b.im == 0) return {a.re / b.re, a.im / b.re};
  if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  const T ratio = b.im / b.re, size = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / size, (a.im - a.re * ratio) / size};
}

// These are templates so that a kernel without complex numbers does not pay for compiling them. Inlined for
// each lane, they would take NVRTC seconds apiece.
#define FUSER_COMPLEX(name) template <class Z> FUSER_COLD Z complex_##name(Z z)

template <class T> FUSER_INLINE complex<double> in_double(complex<T> z) { return {z.re, z.im}; }
template <class Z> FUSER_INLINE Z scaled(Z z, double factor) { return {z.re * factor, z.im * factor}; }
template <class Z> FUSER_INLINE Z swapped(Z z) { return {z.im, z.re}; }

FUSER_COMPLEX(exp) {
  const double size = exp(z.re);
  return {size * cos(z.im), z.im == 0 ? z.im : size * sin(z.im)};
}

FUSER_COMPLEX(expm1) {
  const double half_sine = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, complex_exp(z).im};
}

FUSER_COMPLEX(log) { return {log(hypot(z.re, z.im)), atan2(z.im, z.re)}; }

FUSER_COMPLEX(log1p) {
  const Z plain = complex_log(Z{1 + z.re, z.im});
  return hypot(z.re, z.im) < 0.5 ? Z{log1p(z.re * (2 + z.re) + z.im * z.im) / 2, plain.im} : plain;
}

FUSER_COMPLEX(sqrt) {
  if (fabs(z.im) == infinity()) return {infinity(), z.im};
  const double root = sqrt(fabs(z.re) / 2 + hypot(z.re, z.im) / 2), other = root == 0 ? z.im : z.im / root / 2;
  return z.re >= 0 ? Z{root, other} : Z{fabs(other), copysign(root, z.im)};
}

FUSER_COMPLEX(tanh) {
  if (fabs(z.re) > 22) return {copysign(1.0, z.re), 4 * sin(z.im) * cos(z.im) * exp(-2 * fabs(z.re))};
  const double t = tan(z.im), s = sinh(z.re), b = 1 + t * t, divisor = 1 + b * s * s;
  return {b * sqrt(1 + s * s) * s / divisor, t / divisor};
}

FUSER_COMPLEX(asin) {
  const Z a = complex_sqrt(Z{1 - z.re, -z.im}), b = complex_sqrt(Z{1 + z.re, z.im});
  return {atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}

FUSER_COMPLEX(acos) {
  const Z a = complex_sqrt(Z{1 - z.re, -z.im}), b = complex_sqrt(Z{1 + z.re, z.im});
  return {2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}

FUSER_COMPLEX(acosh) {
  const Z a = complex_sqrt(Z{z.re - 1, z.im}), b = complex_sqrt(Z{z.re + 1, z.im});
  return {asinh(a.re * b.re + a.im * b.im), 2 * atan2(a.im, b.re)};
}

FUSER_COMPLEX(atanh) { return scaled(complex_log1p(z) - complex_log1p(-z), 0.5); }
FUSER_COMPLEX(exp2) { return complex_exp(scaled(z, 0.693147180559945309)); }
FUSER_COMPLEX(log2) { return scaled(complex_log(z), 1.44269504088896341); }
FUSER_COMPLEX(log10) { return scaled(complex_log(z), 0.434294481903251828); }
FUSER_COMPLEX(rsqrt) { return Z{1, 0} / complex_sqrt(z); }
FUSER_COMPLEX(sigmoid) { return Z{1, 0} / (Z{1, 0} + complex_exp(-z)); }
FUSER_COMPLEX(silu) { return z * complex_sigmoid(z); }
FUSER_COMPLEX(sinh) { return {sinh(z.re) * cos(z.im), cosh(z.re) * sin(z.im)}; }
FUSER_COMPLEX(cosh) { return {cosh(z.re) * cos(z.im), sinh(z.re) * sin(z.im)}; }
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
