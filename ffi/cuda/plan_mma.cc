// Chooses the constants of kernels/mma.cuh.
#include <algorithm>

#include "cuda/gemm_source.h"

namespace jax_fp8::cuda {
namespace {

// With this many warps on each SM, their loads cover the latency of memory.
constexpr int kWarpsToFill = 16;
// A block of 8 warps can still give each thread every register.
constexpr int kMaxSplit = 8;

struct Shape {
  int fragments_m, fragments_n;  // A warp's, of 8 rows and 16 columns each.
  int warps_m = 1, warps_n = 1;

  int tile_m() const { return 8 * fragments_m * warps_m; }
  int tile_n() const { return 16 * fragments_n * warps_n; }
};

// How many bf16 terms keep the precision asked of an operand.
int terms_of(const GemmOperand& operand, WidePrecision precision) {
  if (operand.dtype != DType::kF16 && operand.dtype != DType::kF32) return 1;
  if (precision == WidePrecision::kBF16) return 1;
  return operand.dtype == DType::kF32 && precision == WidePrecision::kF32 ? 3 : 2;
}

bool loads_along_k(const GemmProblem& problem, const GemmOperand& operand, int64_t rows, int span) {
  return operand.k_contiguous() && problem.k % span == 0 && matrix_stride(operand) % span == 0 &&
         (rows == 1 || operand.row_stride % span == 0);
}

bool loads_along_rows(const GemmOperand& operand, int64_t rows, int count) {
  return !operand.k_contiguous() && operand.row_stride == 1 && rows % count == 0 &&
         operand.k_stride % count == 0 && matrix_stride(operand) % count == 0;
}

// The longest span that stays within one scale and keeps K-contiguous loads aligned.
int choose_span(const GemmProblem& problem, int longest) {
  const auto suits = [&](const GemmOperand& operand, int64_t rows, int span) {
    return scale_run(operand) % (4 * span) == 0 &&
           (!operand.k_contiguous() || loads_along_k(problem, operand, rows, span));
  };
  int span = longest;
  while (span > 4 &&
         !(suits(problem.lhs, problem.m, span) && suits(problem.rhs, problem.n, span))) {
    span /= 2;
  }
  return span;
}

// `light` operands need few enough registers for a warp to take 64 columns.
Shape choose_shape(const GemmProblem& problem, bool light) {
  const int64_t rows = typical_rows(problem);
  if (rows > 2 * kFewRows) return {4, light ? 4 : 2, 2, 2};
  if (rows > 16) return {4, 2};
  if (rows > 8) return {2, 2};
  // With columns contiguous, it takes 32 of them to fill a memory sector.
  return {1, problem.rhs.k_contiguous() ? 1 : 2};
}

}  // namespace

Decision plan_mma(const GemmProblem& problem, const Hardware& hardware) {
  const GemmOperand &lhs = problem.lhs, &rhs = problem.rhs;
  if (!is_fp8(lhs.dtype) && !is_fp8(rhs.dtype)) return Declined{"neither operand is FP8"};
  if (problem.groups_cut_k) return Declined{"its groups cut K"};
  if (exceeds_extent(problem)) return Declined{"an axis has more than 2^31 elements"};
  if (scale_run(lhs) % 16 != 0 || scale_run(rhs) % 16 != 0) {
    return Declined{"a scale's block along K is not a multiple of 16"};
  }
  const int terms =
      std::max(terms_of(lhs, problem.wide_precision), terms_of(rhs, problem.wide_precision));
  const bool heavy = terms > 1 || lhs.dtype == DType::kF32 || rhs.dtype == DType::kF32;
  const bool plain = is_fp8(rhs.dtype) && scale_run(rhs) == 0 && lhs.k_contiguous();
  const Shape shape = choose_shape(problem, !heavy && plain);
  const Tiling tiling = tile(problem, shape.tile_m(), shape.tile_n());
  if (tiling.count == 0) return Plan{"mma empty", "", absmax_results(problem)};

  const bool contiguous = lhs.k_contiguous() && rhs.k_contiguous();
  // Streaming a weight needs the warps more than it needs the registers.
  const bool streams =
      typical_rows(problem) <= kFewRows && !heavy && is_fp8(rhs.dtype) && contiguous;
  // In a partial tile each row has an address of its own, and past K each load has a test.
  const bool irregular = problem.grouped || problem.m % tiling.tile_m != 0 || problem.k % 64 != 0;
  const bool short_of_registers =
      heavy || (shape.fragments_m > 2 && (!contiguous || (streams && irregular)));
  const int span = choose_span(problem, short_of_registers ? 8 : 16);
  // A prefetch doubles the loads in flight, and the registers that they take.
  const int fragments = shape.fragments_m * shape.fragments_n;
  const int depth = std::max(1, (fragments == 1 ? 4 : fragments <= 4 ? 2 : 1) / (streams ? 2 : 1));
  const int warps = shape.warps_m * shape.warps_n;
  // The split comes from the shape and the hardware alone, which fixes the order of the sum.
  int split = 1;
  while (2 * split * warps <= kMaxSplit && 2 * split * depth * 4 * span <= problem.k &&
         tiling.count * warps * split < kWarpsToFill * hardware.multiprocessors) {
    split *= 2;
  }
  // A group may start at any row, so its rows cannot be loaded as aligned vectors.
  const auto access = [&](const GemmOperand& operand, int64_t rows, int count, bool ragged) {
    if (loads_along_k(problem, operand, rows, span)) return "Access::along_k";
    return !ragged && loads_along_rows(operand, rows, count) ? "Access::along_rows"
                                                             : "Access::by_element";
  };
  // Four more floats spread a warp's writes over all banks.
  const int pitch = tiling.tile_n + 4;

  Source out = gemm_source(problem, tiling);
  out.line("enum class Access { along_k, along_rows, by_element };");
  out.constant("Access", "kLhsAccess", access(lhs, problem.m, shape.fragments_m, problem.grouped));
  out.constant("Access", "kRhsAccess", access(rhs, problem.n, 2 * shape.fragments_n, false));
  out.integer("kFragmentsM", shape.fragments_m);
  out.integer("kFragmentsN", shape.fragments_n);
  out.integer("kWarpsM", shape.warps_m);
  out.integer("kWarpsN", shape.warps_n);
  out.integer("kSplit", split);
  out.integer("kSpan", span);
  out.integer("kDepth", depth);
  out.integer("kTerms", terms);
  out.integer("kPitch", pitch);
  out.flag("kPrefetches", streams);
  out.integer("kResidentBlocks", streams ? kWarpsToFill / (warps * split) : 1);
  out.include("mma.cuh");
  return Plan{
      .name = text("mma ", tiling.tile_m, "x", tiling.tile_n, " split ", split),
      .source = out.str(),
      .zeroed = absmax_results(problem),
      .launches = {{"jax_fp8_mma", tiling.count, 32 * warps * split,
                    4 * split * tiling.tile_m * pitch}},
      .extents = extents_of(problem, tiling),
  };
}

}  // namespace jax_fp8::cuda
