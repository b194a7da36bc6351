// Drives the few-row kernels.
#include <algorithm>
#include <cmath>

#include "cpu/gemm/tile_product.h"

namespace jax_fp8::cpu {
namespace {

// Rows on their way into tiles are widened this much of K at a time, which stays in cache.
constexpr int64_t kTiledDepth = 256;

// To f32 rows, with their scales along K, and zero-padded to whole chunks.
void widen_few(const TileProduct& t, Range k, const StreamScratch& s) {
  if (t.strip.k_contiguous()) {
    t.strip.stage(t.rows, k, true, s.few, s.few_stride, s.spare);
  } else {
    const int64_t width = round_up(t.rows.count, kPadding);
    for (int64_t done = 0; done < k.count; done += kPadding) {
      const Range part{k.start + done, std::min(kPadding, k.count - done)};
      t.strip.stage(t.rows, part, true, s.turned, width, s.spare);
      for (int64_t i = 0; i < t.rows.count; ++i) {
        for (int64_t j = 0; j < part.count; ++j) {
          s.few[i * s.few_stride + done + j] = s.turned[j * width + i];
        }
      }
    }
  }
  const int64_t padded = round_up(k.count, t.kernels.chunk);
  for (int64_t i = 0; i < t.rows.count; ++i) {
    std::fill(s.few + i * s.few_stride + k.count, s.few + i * s.few_stride + padded, 0.f);
  }
}

bool can_use_subnormals(const TileProduct& t, Range k, const StreamScratch& s) {
  if (!t.plan.stream->by_subnormals || !t.kernels.tuning.fast_subnormals) return false;
  if (!is_weight_format(t.panel.dtype())) return false;
  for (int64_t i = 0; i < t.rows.count; ++i) {
    if (t.kernels.absmax(s.few + i * s.few_stride, k.count) >= bits_of(kSubnormalStreamLimit))
      return false;
  }
  return true;
}

// These return the kernel that the rows are packed for.
const StreamKernel& pack_rows(const TileProduct& t, Range k, const StreamScratch& s) {
  widen_few(t, k, s);
  const StreamKernel& kernel =
      can_use_subnormals(t, k, s) ? *t.plan.stream->by_subnormals : *t.plan.stream;
  for (int64_t i = 0; kernel.arrange && i < t.rows.count; ++i) {
    kernel.arrange(s.few + i * s.few_stride, round_up(k.count, t.kernels.chunk));
  }
  return kernel;
}

const StreamKernel& pack_tiles(const TileProduct& t, Range k, const StreamScratch& s) {
  const int terms = t.plan.strip_terms;
  for (int64_t i = 0; i * kTiledDepth < k.count; ++i) {
    const Range part = piece(k, kTiledDepth, i);
    widen_few(t, part, s);
    const int64_t padded = round_up(part.count, t.kernels.chunk);
    t.plan.stream->pack_tiles({DType::kF32, s.few, t.rows.count, padded, s.few_stride}, terms,
                              s.tiles + tiled_words(t.rows.count * terms, i * kTiledDepth));
  }
  return *t.plan.stream;
}

// A NaN weight makes its whole column of the result NaN. For an infinity, see infinities.h.
void poison_nan_columns(const TileProduct& t, const Window& weight) {
  for (int64_t i = 0; i < weight.rows; ++i) {
    for (int64_t j = 0; j < weight.cols; ++j) {
      if (std::isfinite(read_element(weight.data, weight.dtype, i * weight.stride + j))) continue;
      const int64_t col = t.panel.k_contiguous() ? i : j;
      for (int64_t row = 0; row < t.rows.count; ++row) t.sums[row * t.sums_stride + col] = kNaN;
    }
  }
}

void stream_range(const TileProduct& t, Range whole, StreamScratch& s) {
  const int64_t l2_floats = t.kernels.tuning.caches.l2 / 2 / sizeof(float);
  const int64_t run = t.panel.scale_run();
  const bool tiled = t.plan.stream->pack_tiles;
  std::fill_n(t.sums, t.rows.count * t.sums_stride, 0.f);
  for (int64_t start = whole.start, end = start + whole.count; start < end;) {
    Range k{start, std::min(t.plan.k_step, end - start)};
    // A step is whole runs, or lies within one.
    if (run && start + k.count < end && (start + k.count) / run > start / run) {
      k.count = (start + k.count) / run * run - start;
    }
    if (run && start % run) k.count = std::min(k.count, run - start % run);
    if (!s.packed_for || k.count != t.k) {
      s.packed_for = tiled ? &pack_tiles(t, k, s) : &pack_rows(t, k, s);
    }
    RunScales scales;
    if (run) scales = t.panel.read_run_scales(t.cols, k, s.scales);
    const Window weight = t.panel.window(t.cols, k);
    if (!s.packed_for->run({tiled ? s.tiles : s.few, t.rows.count, s.few_stride, weight, scales,
                            t.sums, t.sums_stride, s.partial, l2_floats, t.plan.strip_terms,
                            t.kernels.tuning.streams_in_order})) {
      poison_nan_columns(t, weight);
    }
    start += k.count;
  }
}

}  // namespace

StreamScratch::StreamScratch(const GemmPlan& plan, int64_t k, Arena& arena) {
  const int64_t depth = std::min(plan.k_step, k);
  const bool along_k = plan.kernel == Kernel::kStreamAlongK || plan.kernel == Kernel::kStagedAlongK;
  const bool tiled = plan.stream->pack_tiles;
  const int64_t runs = along_k ? ceil_div(depth, kNvRun) : kRunsPerStep;
  const int64_t tall = padded_stride(plan.tile_rows), wide = padded_stride(plan.tile_cols);
  few_stride = tiled ? padded_stride(kTiledDepth) : along_k ? padded_stride(depth) : kStripStride;
  few = arena.take(plan.tile_rows * few_stride);
  spare = arena.take(std::max(few_stride, tall));
  turned = arena.take(kPadding * tall);
  scales = arena.take(along_k ? plan.tile_cols * padded_stride(runs + 1) : runs * wide);
  partial = arena.take(along_k ? 0 : (plan.tile_rows + 1) * wide);
  tiles = arena.take(tiled ? tiled_words(plan.tile_rows * plan.strip_terms, depth) : 0);
}

void stream_product(const TileProduct& tile, StreamScratch& scratch) {
  stream_range(tile, {0, tile.k}, scratch);
}

void stream_part(TileProduct tile, StreamScratch& scratch, int64_t part) {
  tile.sums = tile.shared + part * tile.rows.count * tile.sums_stride;
  stream_range(tile, piece({0, tile.k}, tile.plan.k_part, part), scratch);
}

void add_parts(const TileProduct& t) {
  const int64_t floats = t.rows.count * t.sums_stride;
  const float* sum = t.shared;
  for (int64_t part = 1; part * t.plan.k_part < t.k; ++part, sum = t.sums) {
    const float* next = t.shared + part * floats;
    t.kernels.apply(Op::kAdd, sum, next, next, floats, t.sums);
  }
}

}  // namespace jax_fp8::cpu
