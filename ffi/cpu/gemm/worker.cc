#include "cpu/gemm/worker.h"

#include <algorithm>
#include <utility>

#include "cpu/runtime/infinities.h"
#include "cpu/runtime/scratch.h"

namespace jax_fp8::cpu {

void Worker::run(const Section& section, int64_t task) {
  if (&section != section_) start_section(section);
  const GemmProblem& p = *section.problem;
  const GemmPlan& plan = section.plan;
  // Tasks go by batch, then by row of tiles or by slice, then by column of tiles. But parts of K
  // follow each other, because each fetches the start of the next.
  const int64_t col_tiles = section.col_tiles();
  const int64_t steps = section.fills ? section.slices() : section.row_tiles();
  const Place place{.batch = section.batches.start + task / col_tiles / steps,
                    .col_tile = (plan.k_part ? task / steps : task) % col_tiles,
                    .step = (plan.k_part ? task : task / col_tiles) % steps};

  const OperandReader lhs = reader(p.lhs, place.batch), rhs = reader(p.rhs, place.batch);
  std::optional<OperandReader> gate;
  if (p.gate) gate.emplace(reader(*p.gate, place.batch));
  TileProduct tile = tile_at(place, lhs, rhs, false);
  if (section.fills) {
    if (gate && !section.shares_lhs()) fill(tile_at(place, lhs, *gate, true), place.step);
    return fill(tile, place.step);
  }

  const Range rows = plan.swapped ? tile.cols : tile.rows;
  const Range cols = plan.swapped ? tile.rows : tile.cols;
  if (gate) multiply(tile_at(place, lhs, *gate, true), place.batch, [](Range) {});
  if (!plan.stream) {
    const int count = epilogue_lookaheads(p, place.batch, rows, cols, lookaheads_);
    tile.epilogue_arrays = std::span(lookaheads_).first(count);
  }
  const auto scales_of = [&](const OperandReader& operand, Range range, float* out) -> float* {
    if (section.k == 0 || !operand.has_row_scales()) return nullptr;
    operand.read_scales(range, 0, out);
    return out;
  };
  // The scales are read late, so that memory has had time to answer the prefetch.
  std::optional<SumsTile> sums;
  const auto finish = [&](Range done) {
    if (!sums) {
      sums = {place.batch,
              rows,
              cols,
              sums_[0],
              tile.sums_stride,
              scales_of(lhs, rows, row_scales_),
              scales_of(rhs, cols, col_scales_[0]),
              gate ? sums_[1] : nullptr,
              gate ? scales_of(*gate, cols, col_scales_[1]) : nullptr};
    }
    run_epilogue_on(plan.swapped ? *sums : sums->part(done));
  };
  multiply(tile, place.batch, std::ref(finish));
}

void Worker::start_section(const Section& section) {
  const bool keeps_scratch = section_ && keeps_packed_rows(section);
  section_ = &section;
  if (keeps_scratch) return;
  const GemmPlan& plan = section.plan;
  const int64_t tall = padded_stride(plan.tile_rows), wide = padded_stride(plan.tile_cols);
  int64_t weights = 1, values = 0;
  for (const GemmProblem& p : products_) {
    weights = std::max<int64_t>(weights, p.weights());
    values = std::max(values, epilogue_scratch(p.epilogue));
  }
  lay_out_scratch([&](Arena& arena) {
    // Register tiles and transposes touch whole squares of the sums.
    const bool in_squares = !plan.stream || plan.swapped;
    for (int i = 0; i < weights; ++i) {
      sums_[i] = arena.take(round_up(plan.tile_rows, in_squares ? kPadding : 1) * wide);
      turned_[i] = arena.take(plan.swapped ? kPadding * tall : 0);
      col_scales_[i] = arena.take(std::max(tall, wide));
    }
    row_scales_ = arena.take(std::max(tall, wide));
    values_ = arena.take(values);
    if (plan.stream) {
      stream_.emplace(plan, section.k, arena);
    } else {
      blocked_.emplace(kernels_, plan, section.k, arena);
    }
  });
}

// Whether the next section is another product that streams past the same few rows.
bool Worker::keeps_packed_rows(const Section& next) const {
  const GemmProblem &a = *section_->problem, &b = *next.problem;
  return &a != &b && next.plan == section_->plan && next.plan.stream && !next.plan.swapped &&
         a.batch == 1 && b.batch == 1 && a.rhs.dtype == b.rhs.dtype;
}

OperandReader Worker::reader(const GemmOperand& operand, int64_t batch) const {
  return {kernels_, operand, batch, section_->k_start, section_->problem->wide_precision};
}

TileProduct Worker::tile_at(const Place& place, const OperandReader& lhs, const OperandReader& rhs,
                            bool of_gate) const {
  const Section& section = *section_;
  const GemmPlan& plan = section.plan;
  float* shared = nullptr;
  if (plan.uses_shared_block()) {
    const int64_t column = (place.batch - section.batches.start) * section.col_tiles();
    shared = shared_ + section.shared_offset +
             (column + place.col_tile) * section.column_floats(kernels_.group);
    if (of_gate && !section.shares_lhs()) shared += section.weight_floats(kernels_.group);
  }
  return {kernels_,
          plan,
          plan.swapped ? rhs : lhs,
          plan.swapped ? lhs : rhs,
          piece(section.rows, plan.tile_rows, section.fills ? 0 : place.step),
          piece(section.cols, plan.tile_cols, place.col_tile),
          section.k,
          sums_[of_gate],
          padded_stride(plan.tile_cols),
          shared};
}

void Worker::fill(const TileProduct& tile, int64_t slice) {
  if (tile.plan.stream) return stream_part(tile, *stream_, slice);
  pack_shared_panels(tile, *blocked_, slice);
}

void Worker::multiply(const TileProduct& tile, int64_t batch, const Finish& finish) {
  const GemmPlan& plan = tile.plan;
  if (tile.k == 0) {
    std::fill_n(tile.sums, tile.rows.count * tile.sums_stride, 0.f);
  } else if (plan.k_part) {
    add_parts(tile);
  } else if (plan.stream) {
    tile.panel.prefetch_row_scales(tile.cols);
    // In a swapped plan the few rows are the rhs's and the gate's in turn.
    const bool alternates = plan.swapped && section_->problem->gate;
    if (std::exchange(packed_batch_, batch) != batch || alternates) stream_->packed_for = nullptr;
    stream_product(tile, *stream_);
  } else {
    blocked_product(tile, *blocked_, finish);
    if (plan.paired) look_for_infinity(tile);
    return;
  }
  look_for_infinity(tile);
  finish(tile.rows);
}

// The sums are few, so the codes are read again only if some sum is NaN.
void Worker::look_for_infinity(const TileProduct& t) {
  if (!has_rare_infinities(t.strip.dtype()) && !has_rare_infinities(t.panel.dtype())) return;
  for (int64_t row = 0; row < t.rows.count; ++row) {
    if (kernels_.absmax(t.sums + row * t.sums_stride, t.cols.count) > bits_of(kInfinity)) {
      met_infinity_ |= holds_rare_infinity(kernels_, t.strip.window(t.rows, {0, t.k})) ||
                       holds_rare_infinity(kernels_, t.panel.window(t.cols, {0, t.k}));
      return;
    }
  }
}

// A swapped plan's sums are the result's transpose.
void Worker::run_epilogue_on(const SumsTile& tile) {
  const GemmProblem& p = *section_->problem;
  AbsMaxBits& absmax = absmax_[&p - products_.data()];
  if (!section_->plan.swapped) return run_epilogue(kernels_, p, tile, values_, absmax);
  SumsTile turned = tile;
  turned.sums = turned_[0];
  if (p.gate) turned.gate_sums = turned_[1];
  turned.stride = padded_stride(section_->plan.tile_rows);
  for (int64_t done = 0; done < tile.rows.count; done += kPadding) {
    turned.rows = {tile.rows.start + done, std::min(kPadding, tile.rows.count - done)};
    if (tile.row_scales) turned.row_scales = tile.row_scales + done;
    for (int i = 0; i < p.weights(); ++i) {
      kernels_.transpose(
          {DType::kF32, sums_[i] + done, tile.cols.count, turned.rows.count, tile.stride},
          {turned_[i], turned.stride, kernels_.group});
    }
    run_epilogue(kernels_, p, turned, values_, absmax);
  }
}

}  // namespace jax_fp8::cpu
