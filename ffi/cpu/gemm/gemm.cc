// Runs a product's schedule, and takes each tile from its sums to its results.
#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "cpu/gemm/epilogue_runner.h"
#include "cpu/gemm/schedule.h"
#include "cpu/gemm/tile_product.h"
#include "cpu/runtime/infinities.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

class Worker {
 public:
  Worker(const GemmProblem& problem, const Kernels& kernels, float* shared)
      : p_(problem), kernels_(kernels), shared_(shared) {}

  void run(const Section& section, int64_t task) {
    if (&section != section_) start_section(section);
    const GemmPlan& plan = section.plan;
    // Tasks go by batch, then by row of tiles or by slice, then by column of tiles. But parts of K
    // follow each other, because each fetches the start of the next.
    const int64_t col_tiles = section.col_tiles();
    const int64_t steps = section.fills ? section.slices() : section.row_tiles();
    const int64_t col_tile = (plan.k_part ? task / steps : task) % col_tiles;
    const int64_t step = (plan.k_part ? task : task / col_tiles) % steps;
    const int64_t nth_batch = task / col_tiles / steps;
    const int64_t batch = section.batches.start + nth_batch;

    const OperandReader lhs(kernels_, p_.lhs, batch, section.k_start, p_.wide_precision);
    const OperandReader rhs(kernels_, p_.rhs, batch, section.k_start, p_.wide_precision);
    TileProduct tile{kernels_,
                     plan,
                     plan.swapped ? rhs : lhs,
                     plan.swapped ? lhs : rhs,
                     piece(section.rows, plan.tile_rows, section.fills ? 0 : step),
                     piece(section.cols, plan.tile_cols, col_tile),
                     section.k,
                     sums_,
                     padded_stride(plan.tile_cols),
                     nullptr};
    if (plan.uses_shared_block()) {
      tile.shared = shared_ + section.shared_offset +
                    (nth_batch * col_tiles + col_tile) * section.column_floats(kernels_.group);
    }
    if (section.fills && plan.stream) return stream_part(tile, *stream_, step);
    if (section.fills) return pack_shared_panels(tile, *blocked_, step);

    if (section.k == 0) {
      std::fill_n(sums_, tile.rows.count * tile.sums_stride, 0.f);
    } else if (plan.k_part) {
      add_parts(tile);
    } else if (plan.stream) {
      tile.panel.prefetch_row_scales(tile.cols);
      if (std::exchange(packed_batch_, batch) != batch) stream_->packed_for = nullptr;
      stream_product(tile, *stream_);
    } else {
      const int count = epilogue_lookaheads(p_, batch, plan.swapped ? tile.cols : tile.rows,
                                            plan.swapped ? tile.rows : tile.cols, lookaheads_);
      tile.epilogue_arrays = std::span(lookaheads_).first(count);
      const SumsTile sums = sums_of(tile, batch, lhs, rhs);
      blocked_product(tile, *blocked_,
                      [&](Range rows) { finish(plan, plan.swapped ? sums : sums.part(rows)); });
      if (plan.paired) look_for_infinity(tile);
      return;
    }
    look_for_infinity(tile);
    finish(plan, sums_of(tile, batch, lhs, rhs));
  }

  const AbsMaxBits& absmax() const { return absmax_; }
  bool met_infinity() const { return met_infinity_; }

 private:
  // The sums are few, so the codes are read again only if some sum is NaN.
  void look_for_infinity(const TileProduct& t) {
    if (!has_rare_infinities(p_.lhs.dtype) && !has_rare_infinities(p_.rhs.dtype)) return;
    for (int64_t row = 0; row < t.rows.count; ++row) {
      if (kernels_.absmax(t.sums + row * t.sums_stride, t.cols.count) > bits_of(kInfinity)) {
        met_infinity_ |= holds_rare_infinity(kernels_, t.strip.window(t.rows, {0, t.k})) ||
                         holds_rare_infinity(kernels_, t.panel.window(t.cols, {0, t.k}));
        return;
      }
    }
  }

  void start_section(const Section& section) {
    const GemmPlan& plan = section.plan;
    const int64_t tall = padded_stride(plan.tile_rows), wide = padded_stride(plan.tile_cols);
    lay_out_scratch([&](Arena& arena) {
      // Register tiles and transposes touch whole squares of the sums.
      const bool in_squares = !plan.stream || plan.swapped;
      sums_ = arena.take(round_up(plan.tile_rows, in_squares ? kPadding : 1) * wide);
      turned_ = arena.take(plan.swapped ? kPadding * tall : 0);
      row_scales_ = arena.take(std::max(tall, wide));
      col_scales_ = arena.take(std::max(tall, wide));
      values_ = arena.take(epilogue_scratch(p_.epilogue));
      if (plan.stream) {
        stream_.emplace(plan, section.k, arena);
      } else {
        blocked_.emplace(kernels_, plan, section.k, arena);
      }
    });
    section_ = &section;
  }

  // The tile's place in the result, and its scales.
  SumsTile sums_of(const TileProduct& tile, int64_t batch, const OperandReader& lhs,
                   const OperandReader& rhs) {
    const bool swapped = tile.plan.swapped;
    const Range rows = swapped ? tile.cols : tile.rows, cols = swapped ? tile.rows : tile.cols;
    const auto scales_of = [&](const OperandReader& operand, Range range, float* out) -> float* {
      if (tile.k == 0 || !operand.has_row_scales()) return nullptr;
      operand.read_scales(range, 0, out);
      return out;
    };
    return {batch,
            rows,
            cols,
            sums_,
            tile.sums_stride,
            scales_of(lhs, rows, row_scales_),
            scales_of(rhs, cols, col_scales_)};
  }

  // A swapped plan's sums are the result's transpose.
  void finish(const GemmPlan& plan, const SumsTile& tile) {
    if (!plan.swapped) return run_epilogue(kernels_, p_, tile, values_, absmax_);
    SumsTile turned = tile;
    turned.sums = turned_;
    turned.stride = padded_stride(plan.tile_rows);
    for (int64_t done = 0; done < tile.rows.count; done += kPadding) {
      turned.rows = {tile.rows.start + done, std::min(kPadding, tile.rows.count - done)};
      if (tile.row_scales) turned.row_scales = tile.row_scales + done;
      kernels_.transpose(
          {DType::kF32, tile.sums + done, tile.cols.count, turned.rows.count, tile.stride},
          {turned_, turned.stride, kernels_.group});
      run_epilogue(kernels_, p_, turned, values_, absmax_);
    }
  }

  const GemmProblem& p_;
  const Kernels& kernels_;
  float* const shared_;
  const Section* section_ = nullptr;
  int64_t packed_batch_ = -1;
  float *sums_, *turned_, *row_scales_, *col_scales_, *values_;
  std::optional<StreamScratch> stream_;
  std::optional<BlockedScratch> blocked_;
  Lookahead lookaheads_[kMaxEpilogueArrays];
  AbsMaxBits absmax_ = {};
  bool met_infinity_ = false;
};

// The level, with every kernel but the blocked one in f32 priced out.
Kernels in_plain_f32(Kernels kernels) {
  Costs& costs = kernels.tuning.costs;
  costs.stream_nk = costs.staged_nk = costs.stream_kn = {kInfinity, 0};
  kernels.bf16 = nullptr;
  return kernels;
}

}  // namespace

Kernel choose_kernel(GemmProblem p, const Kernels& kernels) {
  p.n = std::max<int64_t>(p.n, 1);
  const int64_t rows = p.grouped ? ceil_div(p.m, std::max<int64_t>(p.batch, 1)) : p.m;
  return plan_gemm(p, std::max<int64_t>(rows, 1), kernels, 1).kernel;
}

void run(const GemmProblem& p, const Kernels& kernels, const Pool& pool) {
  const Schedule schedule = schedule_gemm(p, kernels, pool.threads);
  if (!schedule.sections.empty()) count_launch(schedule.sections.front().plan.kernel);
  const SharedScratch shared(schedule.shared_floats);
  std::mutex mutex;
  AbsMaxBits absmax = {};
  std::atomic<bool> met_infinity = false;
  run_stages(pool, schedule.threads, schedule.stage_ends, [&](TaskQueue& queue) {
    Worker worker(p, kernels, shared.data());
    while (const auto task = queue.take()) {
      const Section& section =
          *std::ranges::upper_bound(schedule.sections, *task, {}, &Section::end_task);
      worker.run(section, *task - section.first_task);
    }
    if (worker.met_infinity()) met_infinity = true;
    // Most products have no absmax, and need not queue for the lock.
    if (worker.absmax() == AbsMaxBits{}) return;
    const std::lock_guard lock(mutex);
    for (int i = 0; i < kMaxResults; ++i) absmax[i] = std::max(absmax[i], worker.absmax()[i]);
  });
  if (met_infinity) return run(p, in_plain_f32(kernels), pool);
  for (size_t i = 0; i < p.results.size(); ++i) {
    const float largest = float_from_bits(absmax[i]);
    if (p.epilogue.results[i].absmax)
      kernels.narrow(&largest, 1, p.results[i].dtype, p.results[i].data);
  }
}

}  // namespace jax_fp8::cpu
