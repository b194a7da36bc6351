// Interprets the epilogue on a tile that is still in cache, and stores the results.
#pragma once

#include <array>

#include "cpu/runtime/gather.h"
#include "gemm_problem.h"

namespace jax_fp8::cpu {

// For each result, the bits of the largest magnitude seen.
using AbsMaxBits = std::array<uint32_t, kMaxResults>;

struct SumsTile {
  int64_t batch;
  Range rows, cols;
  const float* sums;
  int64_t stride;
  const float *row_scales, *col_scales;  // Applied in this order. Either may be null.
  // If the product has a gate: its sums, which lie alike, and its columns' scales.
  const float *gate_sums = nullptr, *gate_scales = nullptr;

  SumsTile part(Range some_rows) const {
    const int64_t skipped = some_rows.start - rows.start;
    SumsTile tile = *this;
    tile.rows = some_rows;
    tile.sums += skipped * stride;
    if (gate_sums) tile.gate_sums += skipped * stride;
    if (row_scales) tile.row_scales += skipped;
    return tile;
  }

  SumsTile of_gate() const {
    return {batch, rows, cols, gate_sums, stride, row_scales, gate_scales};
  }
};

int64_t epilogue_scratch(const Epilogue& program);

// Lists the parts of the results and sides that a tile will touch, and returns how many there are.
// Their rows are too short for the hardware's prefetcher.
int epilogue_lookaheads(const GemmProblem& p, int64_t batch, Range rows, Range cols,
                        Lookahead* out);

void run_epilogue(const Kernels& kernels, const GemmProblem& p, const SumsTile& tile,
                  float* scratch, AbsMaxBits& absmax);

}  // namespace jax_fp8::cpu
