#include "cuda/shape_class.h"

#include <algorithm>

#include "cuda/gemm_source.h"

namespace jax_fp8::cuda {
namespace {

// Below this a weight or an input cannot fill a GPU, and a large one's timing says nothing of it.
constexpr int64_t kSmallElements = 1 << 20;
// From here on a product takes several waves of tiles.
constexpr int64_t kManyRows = 1024;

const char* if_small(double elements) { return elements < kSmallElements ? ", small" : ""; }

std::string_view kind_of(DType dtype) {
  if (dtype == DType::kE4M3FNUZ || dtype == DType::kE5M2FNUZ) return "FNUZ";
  return is_fp8(dtype) ? "FP8" : name_of(dtype);
}

const char* scales_of(const GemmProblem& problem) {
  const GemmOperand &lhs = problem.lhs, &rhs = problem.rhs;
  if (scale_run(lhs) % 128 != 0 || scale_run(rhs) % 128 != 0) return "short block scales";
  if (scale_run(rhs) != 0 && rhs.scale.rows.run() % 128 != 0) return "tile scales";
  if (scale_run(lhs) != 0 || scale_run(rhs) != 0) return "block scales";
  return lhs.scale.rows.is_constant() && rhs.scale.rows.is_constant() ? "one scale" : "row scales";
}

std::string rows_of(const GemmProblem& problem) {
  const int64_t rows = typical_rows(problem);
  if (rows <= 1) return "1 row";
  if (rows <= kFewRows) return text("2 to ", kFewRows, " rows");
  if (rows <= kManyRows) return text(kFewRows + 1, " to ", kManyRows, " rows");
  return text("over ", kManyRows, " rows");
}

// Only where the precision changes the kernel that runs.
const char* sums_of(const GemmProblem& problem) {
  if (problem.accumulation == Accumulation::kF32) return ", f32 sums";
  const bool may_sum_fast = is_fp8(problem.lhs.dtype) && is_fp8(problem.rhs.dtype) &&
                            scale_run(problem.lhs) == 0 && scale_run(problem.rhs) == 0 &&
                            typical_rows(problem) > kFewRows;
  return may_sum_fast && problem.accumulation == Accumulation::kPromoted ? ", promoted" : "";
}

const char* scales_of(const QuantizeProblem& problem) {
  if (!problem.computes_scale) return "given scales";
  if (problem.scale.size() <= 1) return "one scale";
  const int last = problem.input.rank() - 1;
  const bool within_rows = std::all_of(problem.block.begin(), problem.block.begin() + last,
                                       [](int64_t size) { return size == 1; });
  if (within_rows) {
    return problem.block[last] >= problem.input.dims[last] ? "row scales" : "tiles along rows";
  }
  if (problem.block[last] != 1) return "block scales";
  const bool whole = problem.scale.size() == problem.input.dims[last];
  return whole ? "column scales" : "tiles along columns";
}

}  // namespace

std::string shape_class(const GemmProblem& problem) {
  const char* batch = problem.grouped ? " an expert" : problem.batch > 1 ? ", batched" : "";
  return text(kind_of(problem.lhs.dtype), " by ", kind_of(problem.rhs.dtype), ", ",
              scales_of(problem), ", ", rows_of(problem), batch, sums_of(problem),
              problem.lhs.k_contiguous() ? "" : ", lhs as [K, M]",
              problem.rhs.k_contiguous() ? "" : ", rhs as [K, N]",
              if_small(double(problem.n) * problem.k));
}

std::string shape_class(const ReduceProblem& problem) {
  const char* extent = problem.blocks.is_constant() ? "whole"
                       : problem.blocks.run() > 1   ? "along rows"
                                                    : "along columns";
  return text(problem.op == Reduction::kSum ? "sums of " : "extremes of ", kind_of(problem.dtype),
              ", ", extent, if_small(problem.size));
}

std::string shape_class(const QuantizeProblem& problem) {
  return text(kind_of(problem.input.dtype), " to ", kind_of(problem.output.dtype), ", ",
              scales_of(problem), problem.transposed ? ", transposed" : "",
              if_small(problem.input.size()));
}

}  // namespace jax_fp8::cuda
