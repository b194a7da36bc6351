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
    STEP(kRoundF16, round_through<DType::kF16>(x))
    STEP(kMin, x > constant ? splat(constant) : x)
    STEP(kMax, x < constant ? splat(constant) : x)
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

JAX_FP8_INLINE I32 lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return I32{kLane...};
  }(std::make_integer_sequence<int, kLanes>());
}

// Finishes a row of scores in place, and returns the greatest. A NaN need not reach that: it
// reaches the sum.
JAX_FP8_INLINE float top_score(const WeighArgs& args, int64_t row) {
  float* scores = args.scores + row * kStripStride;
  const float* ceilings = args.ceilings ? args.ceilings[row] : nullptr;
  const F32 nothing = splat(-kInfinity);
  F32 tops[2] = {splat(args.softmax[row].max), nothing};
  for (int64_t group = 0; group < args.count; group += kGroup) {
    JAX_FP8_UNROLL
    for (int v = 0; v < 2; ++v) {
      const int64_t i = group + v * kLanes;
      F32 x = load(scores + i);
      if (args.key_scales) x *= load(args.key_scales + i);
      if (ceilings) x = load(ceilings + i) <= kHiddenScore ? nothing : x;
      if (i + kLanes > args.count) x = lane_numbers() < int32_t(args.count - i) ? x : nothing;
      store(scores + i, x);
      tops[v] = greater(x, tops[v]);
    }
  }
  return max_lane(greater(tops[0], tops[1]));
}

// Each pass takes all of the rows, so that one row's chain of latencies overlaps the next row's.
void weigh(const WeighArgs& given) {
  const WeighArgs args = given;
  constexpr int64_t kRoom = round_up(kMaxStripRows, kLanes);
  float shifts[kRoom], decays[kRoom] = {};
  for (int64_t row = 0; row < args.rows; ++row) {
    const float top = top_score(args, row);
    shifts[row] = top == -kInfinity ? 0 : top;
    decays[row] = args.softmax[row].max - shifts[row];
    args.softmax[row].max = top;
  }
  for (int64_t row = 0; row < args.rows; row += kLanes)
    store(decays + row, exp_of_negative(load(decays + row)));
  for (int64_t row = 0; row < args.rows; ++row) {
    float* scores = args.scores + row * kStripStride;
    F32 sum = {};
    for (int64_t group = 0; group < args.count; group += kGroup) {
      JAX_FP8_UNROLL
      for (int v = 0; v < 2; ++v) {
        const int64_t i = group + v * kLanes;
        const F32 weight = exp_of_negative(load(scores + i) - shifts[row]);
        sum += weight;
        store(scores + i, args.value_scales ? weight * load(args.value_scales + i) : weight);
      }
    }
    args.softmax[row].sum = args.softmax[row].sum * decays[row] + sum_lanes(sum);
    args.decays[row] = decays[row];
  }
}

void blend(float* total, float decay, const float* part, float weight, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(total + i, multiply_add(load(total + i), splat(decay), load(part + i) * weight));
  }
}

}  // namespace
}  // namespace jax_fp8::cpu
