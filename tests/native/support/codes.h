// The formats by their definitions, sharing no arithmetic with the code under test.
#pragma once

#include "formats.h"

namespace jax_fp8::test {

using enum DType;

inline constexpr DType kFp8Types[] = {kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE3M4};
inline constexpr DType kWideTypes[] = {kBF16, kF16, kF32};
inline constexpr DType kFloatTypes[] = {kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ,
                                        kE3M4,   kBF16, kF16,      kF32};
inline constexpr DType kScaleTypes[] = {kF32, kBF16, kF16, kE8M0};

double value_of(DType dtype, uint32_t code);
// Rounds to nearest even. Overflow gives infinity, or NaN in a format without one. E8M0 rounds up.
uint32_t code_of(DType dtype, double value);
inline double rounded(DType dtype, double value) { return value_of(dtype, code_of(dtype, value)); }
double largest_of(DType dtype);

// Any NaN is identical to any other, and -0 differs from +0.
bool identical(double a, double b);

// The most that `roundings` f32 roundings can change a value, relative to it.
double relative_error(int64_t roundings);

}  // namespace jax_fp8::test
