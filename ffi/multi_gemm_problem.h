// A validated call to jax_fp8_multi_gemm: several products of one lhs. Describing reads no buffer's
// contents.
#pragma once

#include "gemm_problem.h"

namespace jax_fp8 {

inline constexpr int kMaxProducts = 4;

struct MultiGemmProblem {
  std::vector<GemmProblem> products;
};

void for_each_address(MultiGemmProblem& p, auto visit) {
  for (GemmProblem& product : p.products) for_each_address(product, visit);
}

MultiGemmProblem describe_multi_gemm(const Call& call);

}  // namespace jax_fp8
