// Lays a whole call out as numbered tasks: its batches or groups, and the packing that they share.
#pragma once

#include <vector>

#include "cpu/gemm/plan.h"
#include "cpu/runtime/gather.h"

namespace jax_fp8::cpu {

// Tasks of one kind, on products that share a plan: part of a batch, or of one group's rows.
struct Section {
  GemmPlan plan;
  Range batches, rows, cols;  // Rows of the strip operand, and of the panel operand.
  int64_t k;                  // 0 for the rows past the last group.
  int64_t k_start;            // Not 0 only if groups cut K.
  const GemmProblem* problem;
  // Where its panels, or the sums of its parts of K, lie in the shared block, as [batch][column of
  // tiles][slice].
  int64_t shared_offset = 0;
  // Whether those panels are the lhs's, as another of the call's products packs them.
  bool borrows_panels = false;
  // A task fills in one such slice for a column of tiles, or else computes one tile.
  bool fills = false;
  int64_t first_task = 0, end_task = 0;

  int64_t row_tiles() const { return ceil_div(rows.count, plan.tile_rows); }
  int64_t col_tiles() const { return ceil_div(cols.count, plan.tile_cols); }
  int64_t slices() const { return ceil_div(k, plan.k_part ? plan.k_part : plan.k_step); }
  // Whether the lhs fills the shared block, and so serves a gate too.
  bool shares_lhs() const { return plan.shares_panels && plan.swapped; }
  // What a column of tiles takes of the shared block for one weight, and with any gate's after it.
  int64_t weight_floats(int64_t group) const;
  int64_t column_floats(int64_t group) const {
    return weight_floats(group) * (shares_lhs() ? 1 : problem->weights());
  }
  int64_t tasks() const { return batches.count * col_tiles() * (fills ? slices() : row_tiles()); }
};

// The call goes in rounds: a stage that fills the shared block, if any section uses it, and then a
// stage of tiles.
struct Schedule {
  int64_t threads;
  std::vector<Section> sections;
  std::vector<int64_t> stage_ends;
  int64_t shared_floats = 0;
};

// Several products must have one lhs. The schedule points to them.
Schedule schedule_gemm(std::span<const GemmProblem> products, const Kernels& kernels,
                       int64_t available_threads);

// The first product as it is planned.
GemmPlan first_plan(std::span<const GemmProblem> products, const Kernels& kernels);

}  // namespace jax_fp8::cpu
