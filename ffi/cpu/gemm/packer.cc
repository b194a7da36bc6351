#include "cpu/gemm/packer.h"

#include <algorithm>

namespace jax_fp8::cpu {
namespace {

// Source rows staged at once, few enough to stay in L1.
constexpr int64_t kRowsInL1 = 32;

void prefetch(const Lookahead& lines) {
  for (int64_t row = 0; row < lines.rows; ++row) {
    for (int64_t at = 0; at < lines.row_bytes; at += 64) {
      __builtin_prefetch(lines.row + row * lines.stride_bytes + at);
    }
  }
}

}  // namespace

Packer::Packer(const Kernels& kernels, const GemmPlan& plan, Arena& arena)
    : kernels_(kernels),
      plan_(plan),
      stride_(padded_stride(std::max({plan.k_step, plan.tile_cols, kTransposedRows}))),
      staged_(arena.take(kRowsInL1 * stride_)),
      words_(arena.take(kRowsInL1 * stride_)),
      spare_(arena.take(stride_)) {}

// The words of a window of at most kRowsInL1 source rows, the way that the operand lies.
void Packer::read_words(const OperandReader& from, Range rows, Range k, int term,
                        const Words& to) const {
  const Window window = from.window(rows, k);
  const bool scales = from.scale_run() && scales_as_packed(plan_.paired, from.scale_dtype());
  if (!plan_.paired) {
    if (!scales && !from.rounds()) return kernels_.widen(window, to);
    if (scales && !from.k_contiguous() && is_fp8(window.dtype) && from.rows_share_scales()) {
      // Each row of the window is one run, so it is scaled as it is widened.
      from.read_scales_along_k(k, spare_);
      return kernels_.widen_scaled(window, {spare_, 1, round_up(rows.count, kernels_.group)}, to);
    }
    if (to.group_stride == kernels_.group) {
      return from.stage(rows, k, true, to.data, to.row_stride, spare_);
    }
    from.stage(rows, k, true, staged_, stride_, spare_);
    return kernels_.widen({DType::kF32, staged_, window.rows, window.cols, stride_}, to);
  }
  if (is_fp8(window.dtype) || window.dtype == DType::kBF16) {
    if (!scales && from.k_contiguous()) return kernels_.bf16->widen(window, {}, to);
    if (!scales) return kernels_.bf16->pair_rows(window, kRowsInL1, to);
    if (from.k_contiguous() && from.has_whole_runs(k)) {
      return kernels_.bf16->widen(window, from.read_run_scales(rows, k, staged_), to);
    }
  }
  Window staged{DType::kF32, staged_, window.rows, window.cols, stride_};
  from.stage(rows, k, scales, staged_, stride_, spare_);
  if (from.k_contiguous()) {
    staged.cols = round_up(k.count, 32);
  } else {
    std::fill(staged_ + staged.rows * stride_, staged_ + kRowsInL1 * stride_, 0.f);
    staged.rows = kRowsInL1;
  }
  kernels_.bf16->pair_terms(staged, term, !from.k_contiguous(), to);
}

void Packer::pack(const OperandReader& from, Range rows, Range k, int term, bool along_k,
                  const Words& to) const {
  const bool source_along_k = from.k_contiguous();
  const int64_t source_rows = source_along_k ? rows.count : k.count;
  for (int64_t done = 0; done < source_rows; done += kRowsInL1) {
    Range part_rows = rows, part_k = k;
    Range& part = source_along_k ? part_rows : part_k;
    part = {part.start + done, std::min(kRowsInL1, source_rows - done)};
    const int64_t first = source_along_k ? done : depth_in_words(plan_.paired, done);
    if (source_along_k == along_k) {
      read_words(from, part_rows, part_k, term,
                 {to.data + first * to.row_stride, to.row_stride, to.group_stride});
      continue;
    }
    const int64_t depth = depth_in_words(plan_.paired, part_k.count);
    const Window words{DType::kF32, words_, source_along_k ? part.count : depth,
                       source_along_k ? depth : rows.count, stride_};
    read_words(from, part_rows, part_k, term, {words_, stride_, kernels_.group});
    // The next rows come from memory while these are transposed.
    part = {part.start + kRowsInL1, std::min(kRowsInL1, source_rows - done - kRowsInL1)};
    prefetch(from.lookahead(part_rows, part_k));
    const int64_t offset = first / kernels_.group * to.group_stride + first % kernels_.group;
    kernels_.transpose(words, {to.data + offset, to.row_stride, to.group_stride});
  }
}

void Packer::pack_scales(const OperandReader& from, Range rows, Range k, float* to,
                         int64_t stride) const {
  const bool left_out = from.scale_run() && !scales_as_packed(plan_.paired, from.scale_dtype());
  for (int64_t done = 0; done < k.count; done += plan_.scaled_run, to += stride) {
    if (left_out) {
      from.read_scales(rows, k.start + done, to);
    } else {
      std::fill_n(to, rows.count, 1.f);
    }
  }
}

}  // namespace jax_fp8::cpu
