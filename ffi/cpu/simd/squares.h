// Transposes a square of vectors in registers.
#pragma once

#include "cpu/simd/vector.h"

namespace jax_fp8::cpu {
namespace {

// Swaps the off-diagonal squares of side kSide, and of every larger side.
template <int kSide>
JAX_FP8_INLINE void swap_squares(F32 (&v)[kLanes]) {
  if constexpr (kSide < kLanes) {
    JAX_FP8_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kSide) continue;
      const F32 a = v[i], b = v[i + kSide];
      v[i] = shuffle<[](int j) { return j & kSide ? kLanes + j - kSide : j; }>(a, b);
      v[i + kSide] = shuffle<[](int j) { return j & kSide ? kLanes + j : j + kSide; }>(a, b);
    }
    swap_squares<2 * kSide>(v);
  }
}

// Interleaves half of each four lanes of a and b: one instruction on every level.
template <int kHalf>
JAX_FP8_INLINE F32 interleave_fours(F32 a, F32 b) {
  return shuffle<[](int j) { return j % 2 * kLanes + j / 4 * 4 + 2 * kHalf + j % 4 / 2; }>(a, b);
}

JAX_FP8_INLINE void transpose_square(F32 (&v)[kLanes]) {
  JAX_FP8_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const F32 a = interleave_fours<0>(v[i], v[i + 2]), b = interleave_fours<0>(v[i + 1], v[i + 3]);
    const F32 c = interleave_fours<1>(v[i], v[i + 2]), d = interleave_fours<1>(v[i + 1], v[i + 3]);
    v[i] = interleave_fours<0>(a, b);
    v[i + 1] = interleave_fours<1>(a, b);
    v[i + 2] = interleave_fours<0>(c, d);
    v[i + 3] = interleave_fours<1>(c, d);
  }
  swap_squares<4>(v);
}

}  // namespace
}  // namespace jax_fp8::cpu
