// The epilogue's transcendental functions, each within a few units in the last place.
// Polynomials are least-squares fits of the relative error on Chebyshev nodes.
#pragma once

#include "cpu/simd/vector.h"

namespace jax_fp8::cpu {
namespace {

// Coefficients from the highest power down.
template <typename... Rest>
JAX_FP8_INLINE F32 polynomial(F32 x, float first, Rest... rest) {
  F32 sum = splat(first);
  ((sum = multiply_add(sum, x, splat(rest))), ...);
  return sum;
}

// NaN passes through.
JAX_FP8_INLINE F32 clamp(F32 x, float low, float high) {
  return lesser(splat(high), greater(splat(low), x));
}

// ln 2 in two parts, the first short enough for exact products with an exponent.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// e^x as 2^exponent * (1 + fraction).
struct Exponential {
  I32 exponent;
  F32 fraction;
};

// Of x + rest, for a small `rest` that the sum would round away.
template <typename... Rest>
JAX_FP8_INLINE Exponential split_exponential(F32 x, Rest... rest) {
  constexpr float kRounder = 0x1.8p23f;
  const F32 shifted = multiply_add((x + ... + rest), splat(1.44269504f), splat(kRounder));
  const F32 n = shifted - kRounder;
  const F32 r =
      multiply_add(n, splat(-kLn2Low), (multiply_add(n, splat(-kLn2High), x) + ... + rest));
  const F32 p = polynomial(r, 0.000198495196f, 0.00139335881f, 0.00833337288f, 0.0416664667f,
                           0.166666672f, 0.5f);
  return {(I32)((U32)shifted - bits_of(kRounder)), multiply_add(r * r, p, r)};
}

JAX_FP8_INLINE F32 two_to_the(I32 n) { return (F32)(((U32)n + 127) << 23); }

// Results below the smallest normal are zero, as XLA's are.
JAX_FP8_INLINE F32 exp(F32 x) {
  constexpr float kUnderflow = -87.33f;
  const auto [n, fraction] = split_exponential(clamp(x, kUnderflow, 89));
  const F32 y = (fraction + 1) * two_to_the(n >> 1) * two_to_the(n - (n >> 1));
  return x < kUnderflow ? F32{} : y;
}

// For |x| up to 40.
JAX_FP8_INLINE F32 expm1_moderate(F32 x) {
  const auto [n, fraction] = split_exponential(x);
  const F32 power = two_to_the(n);
  return multiply_add(fraction, power, power - 1);
}

JAX_FP8_INLINE F32 expm1(F32 x) { return x > 20 ? exp(x) : expm1_moderate(clamp(x, -20, 20)); }

JAX_FP8_INLINE F32 tanh(F32 x) {
  const F32 t = expm1_moderate(lesser(splat(20), magnitude(x + x)));
  return with_sign_of(t / (t + 2), x);
}

JAX_FP8_INLINE F32 logistic(F32 x) {
  const F32 e = exp(-magnitude(x));
  return (x < 0 ? e : splat(1)) / (e + 1);
}

JAX_FP8_INLINE F32 log(F32 x) {
  const I32 subnormal = x < 0x1p-126f;
  const U32 bits = (U32)(subnormal ? x * 0x1p24f : x);
  // x = 2^n * m, with m within a factor of sqrt(2) of 1.
  const I32 n = (I32)(bits - bits_of(0.70710678f)) >> 23;
  const F32 m = (F32)(bits - ((U32)n << 23));
  const F32 s = (m - 1) / (m + 1);
  const F32 series = s * polynomial(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f);
  const F32 e = __builtin_convertvector(n - (subnormal & 24), F32);
  const F32 y = multiply_add(e, splat(kLn2High), multiply_add(e, splat(kLn2Low), series));
  const F32 special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(kNaN) : x;
  return ((x > 0) & (x < kInfinity)) ? y : special;
}

JAX_FP8_INLINE F32 log1p(F32 x) {
  // The quotient undoes the rounding of 1 + x.
  const F32 u = x + 1;
  return ((u == 1) | (u == kInfinity)) ? x : log(u) * (x / (u - 1));
}

JAX_FP8_INLINE F32 erfc_of_positive(F32 x) {
  // Past this, e^(-x^2) is under the smallest normal.
  constexpr float kUnderflow = 9.345f;
  x = lesser(splat(10), x);
  const F32 t = 2 / (x + 2);
  const F32 p =
      polynomial(t - 0.5f, 0.0132312179f, -0.0684530661f, 0.0461833775f, 0.0975561067f, -0.102936f,
                 -0.17203714f, 0.145742461f, 0.558943391f, 0.687160969f, 0.510791361f);
  // exp magnifies an error in x^2, so square a short part exactly and keep the rest apart.
  const F32 high = (F32)((U32)x & 0xFFFFF000);
  const auto [n, fraction] = split_exponential(-high * high, (high - x) * (high + x));
  const F32 factor = t * p;
  return x > kUnderflow ? F32{} : multiply_add(factor, fraction, factor) * two_to_the(n);
}

JAX_FP8_INLINE F32 erfc(F32 x) {
  const F32 y = erfc_of_positive(magnitude(x));
  return x < 0 ? 2 - y : y;
}

JAX_FP8_INLINE F32 erf(F32 x) {
  const F32 near_zero = x * polynomial(x * x, 7.84725926e-05f, -0.000800818903f, 0.00518809911f,
                                       -0.0268536918f, 0.112835824f, -0.37612626f, 1.12837911f);
  return magnitude(x) < 1 ? near_zero : with_sign_of(1 - erfc_of_positive(magnitude(x)), x);
}

JAX_FP8_INLINE F32 sqrt(F32 x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

JAX_FP8_INLINE F32 pow(F32 x, F32 y) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_powf(x[i], y[i]);
  return x;
}

// As XLA's: NaN wins, and -0 is below +0.
JAX_FP8_INLINE F32 maximum(F32 a, F32 b) {
  return (F32)(((I32)greater(a, b) & (I32)greater(b, a)) | (a != a) | (b != b));
}

JAX_FP8_INLINE F32 minimum(F32 a, F32 b) { return (F32)((I32)lesser(a, b) | (I32)lesser(b, a)); }

}  // namespace
}  // namespace jax_fp8::cpu
