// Loops over one row of a block of attention's scores: conditions, score steps and the softmax.
#pragma once

#include "cpu/simd/elementwise.h"

namespace jax_fp8::cpu {
namespace {

void apply_condition(ConditionOp op, const float* first, const float* second, int64_t count,
                     float* out) {
#define STEP(op, expression)                                                          \
  case ConditionOp::op:                                                               \
    for (int64_t i = 0; i < count; i += kLanes) {                                     \
      [[maybe_unused]] const I32 a = load<I32>(first + i), b = load<I32>(second + i); \
      store(out + i, expression);                                                     \
    }                                                                                 \
    return;
  switch (op) {
    STEP(kAdd, (U32)a + (U32)b)
    STEP(kSub, (U32)a - (U32)b)
    STEP(kAbs, a < 0 ? -(U32)a : (U32)a)
    STEP(kLt, truth(a < b))
    STEP(kLe, truth(a <= b))
    STEP(kEq, truth(a == b))
    STEP(kNe, truth(a != b))
    STEP(kAnd, a & b)
    STEP(kOr, a | b)
    STEP(kNot, truth(a == 0))
  }
#undef STEP
}

void apply_score_step(ScoreOp op, float constant, const float* input, int64_t count,
                      float* scores) {
#define STEP(op, expression)                      \
  case ScoreOp::op:                               \
    for (int64_t i = 0; i < count; i += kLanes) { \
      const F32 x = load(scores + i);             \
      store(scores + i, expression);              \
    }                                             \
    return;
  switch (op) {
    STEP(kMul, x * constant)
    STEP(kTanh, tanh(x))
    STEP(kAdd, x + load(input + i))
    STEP(kWhere, load<I32>(input + i) != 0 ? x : splat(constant))
    STEP(kPenalty, load<I32>(input + i) != 0 ? x : x + constant)
  }
#undef STEP
}

Survey survey(const float* ceilings, int64_t count) {
  I32 first = I32{} + int32_t(count), end = {};
  F32 hidden = splat(-kInfinity);
  for (int32_t i = 0; i < count; i += kLanes) {
    const F32 x = load(ceilings + i);
    const I32 is_hidden = x <= kHiddenScore;
    const int32_t piece = i / kPadding * kPadding;
    hidden = is_hidden ? greater(hidden, x) : hidden;
    first = is_hidden ? first : lesser(first, I32{} + piece);
    end = is_hidden ? end : I32{} + int32_t(piece + kPadding);
  }
  return {-max_lane(-first), max_lane(end), max_lane(hidden)};
}

// Exactly zero from -88 down, where the power of two has no exponent left. NaN passes through.
JAX_FP8_INLINE F32 exp_of_negative(F32 x) {
  const auto [n, fraction] = split_exponential(greater(splat(-88), x));
  const F32 power = two_to_the(n);
  return multiply_add(fraction, power, power);
}

float weigh(const WeighArgs& given, RunningSoftmax& softmax) {
  const WeighArgs args = given;
  // A NaN score need not reach the maximum: it reaches the sum.
  F32 tops[2] = {splat(softmax.max), splat(softmax.max)};
  for (int64_t i = 0; i < args.count; i += kGroup) {
    JAX_FP8_UNROLL
    for (int v = 0; v < 2; ++v) {
      F32 x = load(args.scores + i + v * kLanes);
      if (args.ceilings) {
        x = load(args.ceilings + i + v * kLanes) <= kHiddenScore ? splat(-kInfinity) : x;
        store(args.scores + i + v * kLanes, x);
      }
      tops[v] = greater(x, tops[v]);
    }
  }
  const float top = max_lane(greater(tops[0], tops[1]));
  const float shift = top == -kInfinity ? 0 : top;
  F32 sum = {};
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < args.count; i += kLanes) {
    const F32 weight = exp_of_negative(load(args.scores + i) - shift);
    sum += weight;
    store(args.scores + i, args.scales ? weight * load(args.scales + i) : weight);
  }
  const float decay = exp_of_negative(splat(softmax.max - shift))[0];
  softmax.max = top;
  softmax.sum = softmax.sum * decay + sum_lanes(sum);
  return decay;
}

void blend(float* total, float decay, const float* part, float weight, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(total + i, multiply_add(load(total + i), splat(decay), load(part + i) * weight));
  }
}

}  // namespace
}  // namespace jax_fp8::cpu
