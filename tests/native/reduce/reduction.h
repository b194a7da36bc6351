// A case for jax_fp8_reduce, and its oracle.
#pragma once

#include "support/request.h"

namespace jax_fp8::test {

inline constexpr const char* kReductions[] = {"max", "min", "minmax", "absmax", "sum"};
inline constexpr DType kReducedTypes[] = {kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE3M4, kBF16, kF16};

struct Reduce {
  std::string op;
  Array x;
  Shape block;
  bool exact = false;  // No sum rounds, in whatever order it is taken.

  Request request() const;
};

// Runs the reduction. Extremes must match exactly, and sums within their rounding errors.
void check(const Reduce& reduce, const Level& level);

}  // namespace jax_fp8::test
