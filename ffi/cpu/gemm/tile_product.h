// The two ways to compute one tile's sums. Scales that vary along K are applied here, and the
// others afterwards.
#pragma once

#include <functional>

#include "cpu/gemm/operand_reader.h"
#include "cpu/gemm/packer.h"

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
  float* shared;  // This column of tiles' part of the shared block, if the plan uses that.
  // What the epilogue will read and write, as [M][N]. It is fetched during the last slice.
  std::span<const Lookahead> epilogue_arrays = {};
};

struct StreamScratch {
  StreamScratch(const GemmPlan& plan, int64_t k, Arena& arena);

  int64_t few_stride;
  float *few, *spare, *turned, *scales, *partial, *tiles;
  // The few rows stay packed from one tile of a product to the next, for this kernel. It must be
  // null at a product's first tile.
  const StreamKernel* packed_for = nullptr;
};

void stream_product(const TileProduct& tile, StreamScratch& scratch);
// For a plan that cuts K into parts, all of which must be streamed before they are added.
void stream_part(TileProduct tile, StreamScratch& scratch, int64_t part);
void add_parts(const TileProduct& tile);

struct BlockedScratch {
  BlockedScratch(const Kernels& kernels, const GemmPlan& plan, int64_t k, Arena& arena);

  Packer packer;
  int64_t row_scale_stride;
  float *strips, *row_scales, *own_panels;
};

using Finish = std::function<void(Range rows)>;

// Every slice must be packed before any tile of the column is computed.
void pack_shared_panels(const TileProduct& tile, const BlockedScratch& scratch, int64_t slice);
// Calls `finish` with rows whose sums are complete: each strip while it is still in cache, or the
// whole tile if the plan is swapped, where a strip would be a few columns of the result.
void blocked_product(const TileProduct& tile, const BlockedScratch& scratch, const Finish& finish);

}  // namespace jax_fp8::cpu
