// The two ways to compute one tile's sums. Scales that vary along K are applied here, and the
// others afterwards.
#pragma once

#include <functional>

#include "cpu/gemm/operand_reader.h"
#include "cpu/gemm/plan.h"

namespace jax_fp8::cpu {

// The packed panels of one column of tiles, in floats: [slice][term][panel][word][group], with
// each slice's scales after its terms.
struct PanelLayout {
  int64_t panel_stride, term_stride, scales, scale_stride, slice_stride, slices;

  PanelLayout(const GemmPlan& plan, int64_t k, int64_t group);
  int64_t floats() const { return slices * slice_stride; }
};

inline constexpr int kMaxEpilogueArrays = kMaxSides + kMaxResults;

struct TileProduct {
  const Kernels& kernels;
  const GemmPlan& plan;
  const OperandReader &strip, &panel;
  Range rows, cols;
  int64_t k;
  float* sums;
  int64_t sums_stride;
  float* scratch;
  float* shared_panels;  // Those of this column of tiles, if the plan shares them.
  // What the epilogue will read and write, as [M][N]. It is fetched during the last slice.
  std::span<const Lookahead> epilogue_arrays = {};
};

int64_t stream_scratch(const GemmPlan& plan, int64_t k);
// The few rows stay packed in the scratch from one tile of a product to the next, for the kernel
// that `packed_for` names. It must be null at a product's first tile.
void stream_product(const TileProduct& tile, const StreamKernel*& packed_for);

using Finish = std::function<void(Range rows)>;

int64_t blocked_scratch(const GemmPlan& plan, int64_t k, int64_t group);
// Every slice must be packed before any tile of the column is computed.
void pack_shared_panels(const TileProduct& tile, int64_t slice);
// Calls `finish` with rows whose sums are complete: each strip while it is still in cache, or the
// whole tile if the plan is swapped, where a strip would be a few columns of the result.
void blocked_product(const TileProduct& tile, const Finish& finish);

}  // namespace jax_fp8::cpu
