// Describes a product to cuBLASLt, and chooses the constants of kernels/library_scales.cuh, which
// puts the scales as the library wants them.
#include "cuda/gemm_source.h"

namespace jax_fp8::cuda {
namespace {

constexpr int64_t kBlock = 128;
constexpr int kThreads = 256;

int64_t rounded_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }

bool has_block_scales(const GemmProblem& problem) {
  return scale_run(problem.lhs) != 0 || scale_run(problem.rhs) != 0;
}

bool stores_plain_product(const GemmProblem& problem) {
  const auto& results = problem.epilogue.results;
  return results.size() == 1 && results[0].value == 0 && !results[0].absmax &&
         is_wide(problem.results[0].dtype);
}

const char* objection(const GemmProblem& problem) {
  const GemmOperand &lhs = problem.lhs, &rhs = problem.rhs;
  if (const char* reason = objection_of_fp8_cores(problem)) return reason;
  if (lhs.dtype == DType::kE5M2 && rhs.dtype == DType::kE5M2) return "both operands are e5m2";
  if (problem.grouped || problem.batch > 1) return "it is not one product of two matrices";
  if (lhs.stack.size > 1 || rhs.stack.size > 1) return "the device chooses an operand's address";
  if (!stores_plain_product(problem)) return "it has an epilogue";
  if (lhs.row_stride != problem.k || rhs.row_stride != problem.k) return "an operand has gaps";
  if (problem.m % 4 != 0 || problem.n % 16 != 0 || problem.k % 16 != 0) {
    return "M is not a multiple of 4, or N or K of 16";
  }
  if (has_block_scales(problem)) return nullptr;
  // XLA does as well for these by itself, and fuses more.
  if (lhs.scale.rows.is_constant() && rhs.scale.rows.is_constant()) return "it has one scale";
  return problem.accumulation == Accumulation::kFast ? "its sums need not be promoted" : nullptr;
}

// The library takes blocks on one side at most.
std::array<LibraryScales, 2> choose_scales(const GemmProblem& problem) {
  using enum LibraryScales;
  if (!has_block_scales(problem)) return {kRows, kRows};
  if (problem.rhs.scale.rows.run() % kBlock == 0) return {kTiles, kBlocks};
  return {problem.lhs.scale.rows.run() % kBlock == 0 ? kBlocks : kTiles, kTiles};
}

const char* name_of(LibraryScales scales) {
  constexpr const char* kNames[] = {"rows", "tiles", "blocks"};
  return kNames[static_cast<int>(scales)];
}

}  // namespace

Decision plan_cublaslt(const GemmProblem& problem, const Hardware&) {
  if (const char* reason = objection(problem)) return Declined{reason};
  const auto [lhs_scales, rhs_scales] = choose_scales(problem);
  const int64_t steps = has_block_scales(problem) ? ceil_div(problem.k, kBlock) : 1;
  const auto count = [&](LibraryScales scales, int64_t rows) {
    const bool blocks = scales == LibraryScales::kBlocks;
    return blocks ? ceil_div(rows, kBlock) * rounded_up(steps, 4) : rows * steps;
  };
  const int64_t lhs_count = count(lhs_scales, problem.m), rhs_count = count(rhs_scales, problem.n);
  if (lhs_count + rhs_count > kMaxExtent) return Declined{"it has more than 2^31 scales"};
  // The rhs's come first, so that no constant of the kernel depends on M.
  const int64_t lhs_offset = rounded_up(4 * rhs_count, kWorkspaceAlignment);
  const LibraryProduct product{
      .sides = {{{problem.lhs.dtype, problem.m, lhs_scales, lhs_offset},
                 {problem.rhs.dtype, problem.n, rhs_scales, 0}}},
      .k = problem.k,
      .result = problem.results[0].dtype,
      .scratch_offset = rounded_up(lhs_offset + 4 * lhs_count, kWorkspaceAlignment),
  };

  Source out;
  out.include("numbers.cuh");
  write_operands(out, problem);
  out.line("enum class Scales { rows, tiles, blocks };");
  out.constant("Scales", "kLhsScales", text("Scales::", name_of(lhs_scales)));
  out.constant("Scales", "kRhsScales", text("Scales::", name_of(rhs_scales)));
  out.integer("kN", problem.n);
  out.integer("kSteps", steps);
  out.integer("kRhsCount", rhs_count);
  out.offset("kLhsOffset", lhs_offset / 4);
  out.integer("kThreads", kThreads);
  out.include("library_scales.cuh");
  return Plan{
      .name = text("cublaslt ", name_of(lhs_scales), " by ", name_of(rhs_scales)),
      .source = out.str(),
      .launches = {{"jax_fp8_library_scales", ceil_div(lhs_count + rhs_count, kThreads), kThreads,
                    0}},
      .extents = {.rows = int(problem.m)},
      .workspace_bytes = product.scratch_offset + LibraryProduct::kScratchBytes,
      .library = product,
  };
}

}  // namespace jax_fp8::cuda
