// Drives the cache-blocked kernels. For each slice of K, the panels stay in L2, and each strip is
// packed into L1 just before it meets them.
#include <algorithm>

#include "cpu/gemm/tile_product.h"

namespace jax_fp8::cpu {
namespace {

int64_t runs_per_slice(const GemmPlan& plan) {
  return plan.scaled_run ? plan.k_step / plan.scaled_run : 0;
}

Lookahead rows_of(Lookahead array, Range rows) {
  array.row += rows.start * array.stride_bytes;
  array.rows = rows.count;
  return array;
}

class BlockedProduct {
 public:
  BlockedProduct(const TileProduct& tile, const BlockedScratch& scratch)
      : t_(tile),
        plan_(tile.plan),
        group_(tile.kernels.group),
        kernel_(plan_.paired ? tile.kernels.bf16->tile : tile.kernels.fma),
        panels_(plan_, tile.k, group_),
        scratch_(scratch),
        packer_(scratch.packer) {}

  void pack_panels(int64_t slice, float* to) const {
    const Range k = slice_at(slice);
    for (int term = 0; term < plan_.panel_terms; ++term) {
      packer_.pack(t_.panel, t_.cols, k, term, false,
                   {to + term * panels_.term_stride, group_, panels_.panel_stride});
    }
    if (!plan_.scaled_run) return;
    packer_.pack_scales(t_.panel, t_.cols, k, to + panels_.scales, panels_.scale_stride);
  }

  void run(const Finish& finish) const {
    if (kernel_.begin) kernel_.begin();
    for (int64_t slice = 0; slice < panels_.slices; ++slice) {
      if (plan_.shares_panels) {
        multiply_slice(slice, t_.shared + slice * panels_.slice_stride, finish);
      } else {
        pack_panels(slice, scratch_.own_panels);
        multiply_slice(slice, scratch_.own_panels, finish);
      }
    }
    if (kernel_.end) kernel_.end();
    if (plan_.swapped) finish(t_.rows);
  }

 private:
  Range slice_at(int64_t slice) const { return piece({0, t_.k}, plan_.k_step, slice); }

  // The strips that follow `done` rows of a slice.
  Lookahead next_strips(int64_t slice, int64_t done, int64_t count) const {
    if (done >= t_.rows.count) {
      done = 0;
      ++slice;
    }
    return t_.strip.lookahead({t_.rows.start + done, std::min(count, t_.rows.count - done)},
                              slice_at(slice));
  }

  void multiply_slice(int64_t slice, const float* panels, const Finish& finish) const {
    const bool last = slice + 1 == panels_.slices, finishes_strips = last && !plan_.swapped;
    const Range k = slice_at(slice);
    TileArgs args{};
    args.cols = t_.cols.count;
    args.depth = depth_in_words(plan_.paired, k.count);
    args.panel_stride = panels_.panel_stride;
    args.out_stride = t_.sums_stride;
    if (plan_.scaled_run) {
      packer_.pack_scales(t_.strip, t_.rows, k, scratch_.row_scales, scratch_.row_scale_stride);
      const int64_t run = depth_in_words(plan_.paired, plan_.scaled_run);
      args.row_scales = {nullptr, scratch_.row_scale_stride, run};
      args.col_scales = {panels + panels_.scales, panels_.scale_stride, run};
    }
    // What is needed soonest comes first: the next strips, and then what follows the slice. Shared
    // panels are read in address order, which the hardware prefetches by itself.
    Lookahead ahead[1 + kMaxEpilogueArrays];
    args.lookaheads = ahead;
    args.lookahead_count = 1;
    if (last) {
      for (const Lookahead& array : t_.epilogue_arrays) ahead[args.lookahead_count++] = array;
    } else if (!plan_.shares_panels) {
      ahead[args.lookahead_count++] = t_.panel.lookahead(t_.cols, slice_at(slice + 1));
    }

    const int64_t at_once = t_.strip.k_contiguous() ? kernel_.rows : kTransposedRows;
    for (int64_t done = 0; done < t_.rows.count; done += at_once) {
      const Range rows{t_.rows.start + done, std::min(at_once, t_.rows.count - done)};
      ahead[0] = next_strips(slice, done + at_once, at_once);
      if (finishes_strips) {
        std::ranges::transform(t_.epilogue_arrays, ahead + 1, [&](const Lookahead& array) {
          return rows_of(array, {done, rows.count});
        });
      }
      for (int strip_term = 0; strip_term < plan_.strip_terms; ++strip_term) {
        packer_.pack(t_.strip, rows, k, strip_term, true, {scratch_.strips, kStripStride, group_});
        for (int panel_term = 0; panel_term < plan_.panel_terms; ++panel_term) {
          args.panels = panels + panel_term * panels_.term_stride;
          args.accumulate = slice > 0 || strip_term > 0 || panel_term > 0;
          for (int64_t row = 0; row < rows.count; row += kernel_.rows) {
            args.strip = scratch_.strips + row * kStripStride;
            args.rows = std::min<int64_t>(kernel_.rows, rows.count - row);
            if (plan_.scaled_run) args.row_scales.data = scratch_.row_scales + done + row;
            args.out = t_.sums + (done + row) * t_.sums_stride;
            kernel_.run(args);
          }
        }
      }
      if (finishes_strips) finish(rows);
    }
  }

  const TileProduct& t_;
  const GemmPlan& plan_;
  const int64_t group_;
  const TileKernel& kernel_;
  const PanelLayout panels_;
  const BlockedScratch& scratch_;
  const Packer& packer_;
};

}  // namespace

PanelLayout::PanelLayout(const GemmPlan& plan, int64_t k, int64_t group) {
  // A row more than a transpose writes, so that the panels fall in different cache sets.
  const int64_t depth =
      round_up(depth_in_words(plan.paired, std::min(plan.k_step, k)), kPadding) + 1;
  panel_stride = round_up(depth * group, 16);
  term_stride = ceil_div(plan.tile_cols, group) * panel_stride;
  scales = plan.panel_terms * term_stride;
  scale_stride = padded_stride(plan.tile_cols);
  slice_stride = scales + runs_per_slice(plan) * scale_stride;
  slices = ceil_div(k, plan.k_step);
}

BlockedScratch::BlockedScratch(const Kernels& kernels, const GemmPlan& plan, int64_t k,
                               Arena& arena)
    : packer(kernels, plan, arena),
      row_scale_stride(padded_stride(plan.tile_rows)),
      strips(arena.take(kTransposedRows * kStripStride)),
      row_scales(arena.take(runs_per_slice(plan) * row_scale_stride)),
      own_panels(
          arena.take(plan.shares_panels ? 0 : PanelLayout(plan, k, kernels.group).slice_stride)) {}

void pack_shared_panels(const TileProduct& tile, const BlockedScratch& scratch, int64_t slice) {
  const PanelLayout layout(tile.plan, tile.k, tile.kernels.group);
  BlockedProduct(tile, scratch).pack_panels(slice, tile.shared + slice * layout.slice_stride);
}

void blocked_product(const TileProduct& tile, const BlockedScratch& scratch, const Finish& finish) {
  BlockedProduct(tile, scratch).run(finish);
}

}  // namespace jax_fp8::cpu
