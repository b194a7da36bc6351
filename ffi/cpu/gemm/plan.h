// Chooses a kernel and its blocking from the shape and the level's tuning.
#pragma once

#include "cpu/kernels.h"
#include "cpu/runtime/launches.h"
#include "gemm_problem.h"

namespace jax_fp8::cpu {

// Kernels compute tiles whose rows come from a "strip" operand and whose columns come from a
// "panel" operand. In a stream kernel those are the few rows and the weight.
//
// Only the tile's size and `shares_panels` depend on the threads and the caches, and no sum's
// order depends on those.
struct GemmPlan {
  Kernel kernel;
  bool swapped = false;  // The strip operand is the rhs, so tiles are computed transposed.
  int64_t tile_rows = 0, tile_cols = 0;  // MC and NC
  int64_t k_step = 0;                    // KC
  bool paired = false;                   // In a blocked product, a word is two bf16.
  // The panels are packed once for all tiles, and not by each.
  bool shares_panels = false;

  int strip_terms = 1, panel_terms = 1;  // bf16 terms that each operand is split into.
  int64_t scaled_run = 0;                // If not 0, the sums of each such run of K are scaled.

  // If not 0, each such part of K is a task of its own. A tile then adds their sums in order.
  int64_t k_part = 0;
  const StreamKernel* stream = nullptr;  // Null in a blocked product.

  bool uses_shared_block() const { return shares_panels || k_part; }
  bool operator==(const GemmPlan&) const = default;
};

// The most runs of scales in a step of K, for a weight that lies along N.
inline constexpr int64_t kRunsPerStep = 16;

// A scale along K is multiplied into its operand as that is packed, if the words can hold the
// result. Two bf16 can only if it is a power of two.
constexpr bool scales_as_packed(bool paired, DType scale_dtype) {
  return !paired || scale_dtype == DType::kE8M0;
}

// The most floats of packed panels that `threads` threads share at once.
int64_t shared_floats_limit(int64_t threads);

// Plans one m x n x K product, cut so that `threads` threads can share it.
GemmPlan plan_gemm(const GemmProblem& p, int64_t m, int64_t n, const Kernels& kernels,
                   int64_t threads);

}  // namespace jax_fp8::cpu
