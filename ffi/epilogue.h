// The epilogue: a straight line of f32 elementwise steps over the product and side operands.
#pragma once

#include <string_view>
#include <vector>

#include "call.h"

namespace jax_fp8 {

inline constexpr int kMaxSteps = 64;
inline constexpr int kMaxSides = 16;
inline constexpr int kMaxConstants = 32;
inline constexpr int kMaxResults = 8;
inline constexpr int kMaxValues = 1 + kMaxSides + kMaxConstants + kMaxSteps;

// X(enumerator, name in the program's text, number of inputs)
#define JAX_FP8_EPILOGUE_OPS(X)          \
  X(kAdd, "add", 2)                      \
  X(kSub, "sub", 2)                      \
  X(kMul, "mul", 2)                      \
  X(kDiv, "div", 2)                      \
  X(kMax, "max", 2)                      \
  X(kMin, "min", 2)                      \
  X(kPow, "pow", 2)                      \
  X(kEq, "eq", 2)                        \
  X(kNe, "ne", 2)                        \
  X(kLt, "lt", 2)                        \
  X(kLe, "le", 2)                        \
  X(kSelect, "select", 3)                \
  X(kNeg, "neg", 1)                      \
  X(kAbs, "abs", 1)                      \
  X(kExp, "exp", 1)                      \
  X(kExpm1, "expm1", 1)                  \
  X(kLog, "log", 1)                      \
  X(kLog1p, "log1p", 1)                  \
  X(kTanh, "tanh", 1)                    \
  X(kLogistic, "logistic", 1)            \
  X(kErf, "erf", 1)                      \
  X(kErfc, "erfc", 1)                    \
  X(kSqrt, "sqrt", 1)                    \
  X(kRsqrt, "rsqrt", 1)                  \
  X(kRoundE4M3FN, "round_e4m3fn", 1)     \
  X(kRoundE5M2, "round_e5m2", 1)         \
  X(kRoundE4M3FNUZ, "round_e4m3fnuz", 1) \
  X(kRoundE5M2FNUZ, "round_e5m2fnuz", 1) \
  X(kRoundE3M4, "round_e3m4", 1)         \
  X(kRoundBF16, "round_bf16", 1)         \
  X(kRoundF16, "round_f16", 1)

enum class Op : uint8_t {
#define X(op, name, arity) op,
  JAX_FP8_EPILOGUE_OPS(X)
#undef X
};

struct OpInfo {
  Op op;
  std::string_view name;
  int arity;
};

// Refuses an unknown name.
const OpInfo& op_named(std::string_view name);

// Values are numbered: the product, then the sides, the constants, and the steps.
struct Epilogue {
  struct Step {
    Op op;
    uint8_t inputs[3];  // Unused ones are 0.
  };
  struct Result {
    uint8_t value;
    bool absmax;
  };

  int sides = 0;
  std::vector<float> constants;
  std::vector<Step> steps;
  std::vector<Result> results;

  int first_constant() const { return 1 + sides; }
  int first_step() const { return first_constant() + static_cast<int>(constants.size()); }
};

// With no step yet. Refuses too many sides or constants.
Epilogue empty_program(int sides, Floats constants);
// The number of a value such as "v2", which step `op` reads.
uint8_t parse_value(std::string_view token, std::string_view op, const Epilogue& program);

// Parses text such as "add acc s0; max v0 c0; out v1". Empty text is "out acc".
Epilogue parse_epilogue(std::string_view text, int sides, Floats constants);

}  // namespace jax_fp8
