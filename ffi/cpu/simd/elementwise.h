// Loops over f32 values in cache: epilogue steps, scales and the final cast.
#pragma once

#include "cpu/simd/codes.h"
#include "cpu/simd/math.h"

namespace jax_fp8::cpu {
namespace {

template <DType kType>
JAX_FP8_INLINE F32 round_through(F32 x) {
  return decode_codes<kType>(encode_values<kType>(x));
}

JAX_FP8_INLINE F32 truth(I32 mask) { return (F32)(mask & (I32)splat(1)); }

void apply(Op op, const float* first, const float* second, const float* third, int64_t count,
           float* out) {
#define STEP(op, expression)                                                                     \
  case Op::op:                                                                                   \
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i += kLanes) {                        \
      [[maybe_unused]] const F32 a = load(first + i), b = load(second + i), c = load(third + i); \
      store(out + i, expression);                                                                \
    }                                                                                            \
    return;
  switch (op) {
    STEP(kAdd, a + b)
    STEP(kSub, a - b)
    STEP(kMul, a * b)
    STEP(kDiv, a / b)
    STEP(kMax, maximum(a, b))
    STEP(kMin, minimum(a, b))
    STEP(kPow, pow(a, b))
    STEP(kEq, truth(a == b))
    STEP(kNe, truth(a != b))
    STEP(kLt, truth(a < b))
    STEP(kLe, truth(a <= b))
    STEP(kSelect, a != 0 ? b : c)
    STEP(kNeg, -a)
    STEP(kAbs, magnitude(a))
    STEP(kExp, exp(a))
    STEP(kExpm1, expm1(a))
    STEP(kLog, log(a))
    STEP(kLog1p, log1p(a))
    STEP(kTanh, tanh(a))
    STEP(kLogistic, logistic(a))
    STEP(kErf, erf(a))
    STEP(kErfc, erfc(a))
    STEP(kSqrt, sqrt(a))
    STEP(kRsqrt, 1 / sqrt(a))
    STEP(kRoundE4M3FN, round_through<DType::kE4M3FN>(a))
    STEP(kRoundE5M2, round_through<DType::kE5M2>(a))
    STEP(kRoundE4M3FNUZ, round_through<DType::kE4M3FNUZ>(a))
    STEP(kRoundE5M2FNUZ, round_through<DType::kE5M2FNUZ>(a))
    STEP(kRoundE3M4, round_through<DType::kE3M4>(a))
    STEP(kRoundBF16, round_through<DType::kBF16>(a))
    STEP(kRoundF16, round_through<DType::kF16>(a))
  }
#undef STEP
}

void narrow(const float* from, int64_t count, DType dtype, void* to) {
  with_float_or<DType::kBool, DType::kE8M0>(dtype, [&]<DType kType>() {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      store_codes<kType>(advance(to, kType, i), encode_values<kType>(load(from + i)));
    }
    if (i == count) return;
    float tail[kLanes] = {};
    __builtin_memcpy(tail, from + i, (count - i) * sizeof(float));
    store_codes<kType>(tail, encode_values<kType>(load(tail)));
    __builtin_memcpy(advance(to, kType, i), tail, (count - i) * size_of(kType));
  });
}

void scale_runs(float* values, int64_t count, const float* scales, int64_t run) {
  for (int64_t start = 0; start < count; start += run) {
    const int64_t end = lesser(count, start + run);
    const float scale = *scales++;
    int64_t i = start;
    for (; i + kLanes <= end; i += kLanes) store(values + i, load(values + i) * scale);
    for (; i < end; ++i) values[i] *= scale;
  }
}

void scale_sums(const ScaleArgs& given) {
  const ScaleArgs args = given;
  for (int64_t row = 0; row < args.sums.rows; ++row) {
    const float* in = static_cast<const float*>(args.sums.data) + row * args.sums.stride;
    float* out = args.out + row * args.out_stride;
    const F32 row_scale = splat(args.row_scales ? args.row_scales[row] : 1);
    for (int64_t col = 0; col < args.sums.cols; col += kLanes) {
      const F32 sums = load(in + col) * row_scale;
      store(out + col, args.col_scales ? sums * load(args.col_scales + col) : sums);
    }
  }
}

uint32_t absmax(const float* values, int64_t count) {
  I32 largest = {};
  for_each_piece<sizeof(F32)>(values, count * sizeof(float), [&](const char* piece, int64_t) {
    largest = greater(largest, magnitude_bits(load(piece)));
  });
  return max_lane(largest);
}

float sum(const float* values, int64_t count) {
  F32 sums[2] = {};
  for_each_piece<sizeof sums>(values, count * sizeof(float), [&](const char* piece, int64_t) {
    sums[0] += load(piece);
    sums[1] += load(piece + sizeof(F32));
  });
  return sum_lanes(sums[0] + sums[1]);
}

}  // namespace
}  // namespace jax_fp8::cpu
