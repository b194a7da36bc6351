// Drives the few-row kernels.
#include <algorithm>
#include <cmath>

#include "cpu/tile_product.h"

namespace jax_fp8::cpu {
namespace {

struct StreamLayout {
  int64_t few_stride, spare, scales, partial, end;

  StreamLayout(const GemmPlan& plan, int64_t k) {
    const int64_t depth = std::min(plan.k_step, k);
    const bool along_k = plan.kernel != Kernel::kStreamAlongN;
    // The plan admits runs of 16 or more along K, and 8 or more across it, with short steps.
    const int64_t runs = along_k ? ceil_div(depth, 16) : ceil_div(std::min<int64_t>(depth, 512), 8);
    few_stride = padded_stride(depth);
    const int64_t scale_stride = padded_stride(along_k ? runs + 1 : plan.tile_cols);
    spare = plan.tile_rows * few_stride;
    scales = spare + few_stride + kPadding * padded_stride(plan.tile_rows);
    partial = scales + scale_stride * (along_k ? plan.tile_cols : runs);
    end = partial + kMaxStreamRows * padded_stride(plan.tile_cols);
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

// Returns the kernel that they are packed for.
const StreamKernel& pack_few(const TileProduct& t, Range k, float* few, int64_t stride,
                             float* spare) {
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
  const StreamKernel& kernel = choose_kernel(t, few, stride, k.count);
  const int64_t padded = round_up(k.count, t.kernels.chunk);
  for (int64_t i = 0; kernel.arrange && i < t.rows.count; ++i) {
    std::fill(few + i * stride + k.count, few + i * stride + padded, 0.f);
    kernel.arrange(few + i * stride, padded);
  }
  return kernel;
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
  std::fill_n(t.sums, t.rows.count * t.sums_stride, 0.f);
  for (int64_t start = 0; start < t.k;) {
    Range k{start, std::min(t.plan.k_step, t.k - start)};
    // A step is whole runs, or lies within one.
    if (run && start + k.count < t.k && (start + k.count) / run > start / run) {
      k.count = (start + k.count) / run * run - start;
    }
    if (run && start % run) k.count = std::min(k.count, run - start % run);
    if (!packed_for || k.count != t.k) {
      packed_for = &pack_few(t, k, t.scratch, layout.few_stride, t.scratch + layout.spare);
    }
    RunScales scales;
    if (run) scales = t.panel.read_run_scales(t.cols, k, t.scratch + layout.scales);
    const Window weight = t.panel.window(t.cols, k);
    if (!packed_for->run({t.scratch, t.rows.count, layout.few_stride, weight, scales, t.sums,
                          t.sums_stride, t.scratch + layout.partial, l2_floats})) {
      poison_nan_columns(t, weight);
    }
    start += k.count;
  }
}

}  // namespace jax_fp8::cpu
