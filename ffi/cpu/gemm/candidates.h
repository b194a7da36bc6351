// The kernels that can compute a product, each as a record for the planner to choose among.
#pragma once

#include <algorithm>

#include "cpu/gemm/plan.h"

namespace jax_fp8::cpu {

// One m x n x K product at one level. A stream kernel sees it as a few rows by a larger weight.
struct ProductShape {
  const GemmProblem& p;
  int64_t m, n;
  const Kernels& kernels;

  bool weight_is_lhs() const { return m > n; }
  const GemmOperand& few() const { return weight_is_lhs() ? p.rhs : p.lhs; }
  const GemmOperand& weight() const { return weight_is_lhs() ? p.lhs : p.rhs; }
  int64_t rows() const { return std::min(m, n); }
  int64_t cols() const { return std::max(m, n); }
  int64_t weight_run() const { return weight().scale.cols.run(); }
  const Costs& costs() const { return kernels.tuning.costs; }
};

// Only `plan` sees the threads, so the choice of kernel cannot depend on them.
struct Candidate {
  bool (*accepts)(const ProductShape&);
  float (*cost)(const ProductShape&);  // In a Roofline's unit.
  GemmPlan (*plan)(const ProductShape&, int64_t threads);
};

extern const Candidate kStreamNK, kPairedNK, kStagedNK, kTiledNK, kStreamKN, kPairedKN,
    kTiledKN;                                      // stream_plans.cc
extern const Candidate kBlockedF32, kBlockedBF16;  // blocked_plans.cc

// Past this many rows a blocked product has always repaid its packing.
inline constexpr int64_t kMostFewRows = 64;
// With this many tasks each, threads finish within a few percent of each other.
inline constexpr int64_t kTasksPerThread = 8;

// The size of the fewest near-equal pieces of `size` that are multiples of `unit`, at most `limit`.
inline int64_t even_piece(int64_t size, int64_t limit, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, std::max(limit / unit, int64_t{1}) * unit)), unit);
}

inline int bf16_terms(DType dtype, WidePrecision precision) {
  if (precision == WidePrecision::kBF16) return 1;
  return dtype == DType::kF32 ? 3 : dtype == DType::kF16 ? 2 : 1;
}

// The run of the scales that bf16 words cannot take in, or 0.
inline int64_t run_left_to_sums(const GemmOperand& operand) {
  return scales_as_packed(true, operand.scale.dtype) ? 0 : operand.scale.cols.run();
}

}  // namespace jax_fp8::cpu
