// What attention does to each score before the softmax, and the conditions that mask it.
#pragma once

#include "call.h"

namespace jax_fp8 {

inline constexpr int kMaxConditionSteps = 32;
inline constexpr int kMaxScoreSteps = 16;
inline constexpr int kMaxScoreSides = 16;  // Of each kind: biases, and mask operands.

// On int32, which wraps, and on truths.
enum class ConditionOp : uint8_t { kAdd, kSub, kAbs, kLt, kLe, kEq, kNe, kAnd, kOr, kNot };

// Values are numbered: first the mask operands, and then each step's result.
struct ConditionStep {
  ConditionOp op;
  int a, b;  // A step with one input has it twice.
};

enum class ScoreOp : uint8_t {
  kMul,       // score * constant
  kTanh,      // tanh(score)
  kRoundF16,  // score, cast to f16 and back
  kMin,       // min(score, constant)
  kMax,       // max(score, constant)
  kAdd,       // score + biases[input]
  kWhere,     // values[input] ? score : constant
  kPenalty,   // values[input] ? score : score + constant
};

struct ScoreStep {
  ScoreOp op;
  int input = 0;
  float constant = 0;
};

// No step makes a greater score the lesser, so a bound on a score gives a bound on what it becomes.
struct ScoreProgram {
  float scale = 1;  // The leading multiplies, which go into the query.
  std::vector<ScoreStep> steps;
  std::vector<ConditionStep> conditions;
};

// Reads the attributes 'conditions', 'scores' and 'constants'.
ScoreProgram read_score_program(const Call& call, std::span<const DType> masks, int biases);

}  // namespace jax_fp8
