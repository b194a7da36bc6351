// Drives the few-row kernels.
#include <algorithm>
#include <cmath>

#include "cpu/gemm/tile_product.h"

namespace jax_fp8::cpu {
namespace {

// The rows of a TiledStream are widened this much of K at a time, which stays in cache.
constexpr int64_t kTiledDepth = 256;

struct StreamLayout {
  int64_t few_stride, spare, scales, partial, panel, end;

  StreamLayout(const GemmPlan& plan, int64_t k) {
    const int64_t depth = std::min(plan.k_step, k);
    const bool along_k = plan.kernel != Kernel::kStreamAlongN;
    // The plan admits runs of 16 or more along K, and 8 or more across it, with short steps.
    const int64_t runs = along_k ? ceil_div(depth, 16) : ceil_div(std::min<int64_t>(depth, 512), 8);
    few_stride = padded_stride(plan.stages_tiles() ? kTiledDepth : depth);
    const int64_t scale_stride = padded_stride(along_k ? runs + 1 : plan.tile_cols);
    spare = plan.tile_rows * few_stride;
    scales = spare + few_stride + kPadding * padded_stride(plan.tile_rows);
    partial = scales + scale_stride * (along_k ? plan.tile_cols : runs);
    panel = partial + kMaxStreamRows * padded_stride(plan.tile_cols);
    end = panel + (plan.stages_tiles() ? tiled_words(plan.tile_rows * plan.strip_terms, depth) : 0);
  }
};

const StreamKernel& choose_kernel(const TileProduct& t, const float* few, int64_t stride,
                                  int64_t count) {
  const Kernels& kernels = t.kernels;
  if (t.plan.kernel == Kernel::kStagedAlongK) return kernels.staged_along_k;
  if (t.plan.kernel == Kernel::kStreamAlongN) return kernels.stream_along_n;
  if (t.plan.paired) return kernels.bf16->stream_along_k;
  bool subnormals = kernels.tuning.fast_subnormals && t.panel.dtype() == DType::kE4M3FN;
  for (int64_t i = 0; subnormals && i < t.rows.count; ++i) {
    subnormals = kernels.absmax(few + i * stride, count) < bits_of(kSubnormalStreamLimit);
  }
  return subnormals ? kernels.stream_subnormals : kernels.stream_along_k;
}

// To f32 rows, with their scales along K, and zero-padded to whole chunks.
void widen_few(const TileProduct& t, Range k, const StreamLayout& layout) {
  float *few = t.scratch, *spare = t.scratch + layout.spare;
  const int64_t stride = layout.few_stride;
  if (t.strip.k_contiguous()) {
    t.strip.stage(t.rows, k, true, few, stride, spare);
  } else {
    const int64_t width = round_up(t.rows.count, kPadding);
    float* staged = spare + width;
    for (int64_t done = 0; done < k.count; done += kPadding) {
      const Range part{k.start + done, std::min(kPadding, k.count - done)};
      t.strip.stage(t.rows, part, true, staged, width, spare);
      for (int64_t i = 0; i < t.rows.count; ++i) {
        for (int64_t j = 0; j < part.count; ++j) {
          few[i * stride + done + j] = staged[j * width + i];
        }
      }
    }
  }
  const int64_t padded = round_up(k.count, t.kernels.chunk);
  for (int64_t i = 0; i < t.rows.count; ++i) {
    std::fill(few + i * stride + k.count, few + i * stride + padded, 0.f);
  }
}

// These return the kernel that the rows are packed for.
const StreamKernel& pack_rows(const TileProduct& t, Range k, const StreamLayout& layout) {
  widen_few(t, k, layout);
  const StreamKernel& kernel = choose_kernel(t, t.scratch, layout.few_stride, k.count);
  for (int64_t i = 0; kernel.arrange && i < t.rows.count; ++i) {
    kernel.arrange(t.scratch + i * layout.few_stride, round_up(k.count, t.kernels.chunk));
  }
  return kernel;
}

const StreamKernel& pack_panel(const TileProduct& t, Range k, const StreamLayout& layout) {
  const TiledStream& tiled = t.kernels.bf16->staged_along_k;
  const int terms = t.plan.strip_terms;
  for (int64_t i = 0; i * kTiledDepth < k.count; ++i) {
    const Range part = piece(k, kTiledDepth, i);
    widen_few(t, part, layout);
    const int64_t padded = round_up(part.count, t.kernels.chunk);
    tiled.pack({DType::kF32, t.scratch, t.rows.count, padded, layout.few_stride}, terms,
               t.scratch + layout.panel + tiled_words(t.rows.count * terms, i * kTiledDepth));
  }
  return tiled.kernel;
}

// A NaN weight makes its whole column of the result NaN.
void poison_nan_columns(const TileProduct& t, const Window& weight) {
  for (int64_t i = 0; i < weight.rows; ++i) {
    for (int64_t j = 0; j < weight.cols; ++j) {
      if (!std::isnan(read_element(weight.data, weight.dtype, i * weight.stride + j))) continue;
      const int64_t col = t.panel.k_contiguous() ? i : j;
      for (int64_t row = 0; row < t.rows.count; ++row) t.sums[row * t.sums_stride + col] = kNaN;
    }
  }
}

}  // namespace

int64_t stream_scratch(const GemmPlan& plan, int64_t k) { return StreamLayout(plan, k).end; }

void stream_product(const TileProduct& t, const StreamKernel*& packed_for) {
  const StreamLayout layout(t.plan, t.k);
  const int64_t l2_floats = t.kernels.tuning.caches.l2 / 2 / sizeof(float);
  const int64_t run = t.panel.scale_run();
  const bool tiled = t.plan.stages_tiles();
  const float* few = t.scratch + (tiled ? layout.panel : 0);
  std::fill_n(t.sums, t.rows.count * t.sums_stride, 0.f);
  for (int64_t start = 0; start < t.k;) {
    Range k{start, std::min(t.plan.k_step, t.k - start)};
    // A step is whole runs, or lies within one.
    if (run && start + k.count < t.k && (start + k.count) / run > start / run) {
      k.count = (start + k.count) / run * run - start;
    }
    if (run && start % run) k.count = std::min(k.count, run - start % run);
    if (!packed_for || k.count != t.k) {
      packed_for = tiled ? &pack_panel(t, k, layout) : &pack_rows(t, k, layout);
    }
    RunScales scales;
    if (run) scales = t.panel.read_run_scales(t.cols, k, t.scratch + layout.scales);
    const Window weight = t.panel.window(t.cols, k);
    if (!packed_for->run({few, t.rows.count, layout.few_stride, weight, scales, t.sums,
                          t.sums_stride, t.scratch + layout.partial, l2_floats,
                          t.plan.strip_terms})) {
      poison_nan_columns(t, weight);
    }
    start += k.count;
  }
}

}  // namespace jax_fp8::cpu
