// Reads windows of one matrix of a product, whichever way it lies, and of its scale.
#pragma once

#include "cpu/runtime/gather.h"
#include "gemm_problem.h"

namespace jax_fp8::cpu {

class OperandReader {
 public:
  // If groups cut K, `batch` is a group, and K is counted from its `k_start`.
  OperandReader(const Kernels& kernels, const GemmOperand& operand, int64_t batch, int64_t k_start,
                WidePrecision precision);

  DType dtype() const { return operand_.dtype; }
  bool k_contiguous() const { return operand_.k_contiguous(); }
  // Elements of K that share a scale; 0 if all of them do, or there is no scale.
  int64_t scale_run() const { return run_; }
  bool has_row_scales() const { return operand_.scale.present() && run_ == 0; }
  DType scale_dtype() const { return operand_.scale.dtype; }
  // Whether `k` starts on a run's edge, and runs are whole groups.
  bool has_whole_runs(Range k) const { return run_ % kernels_.group == 0 && k.start % run_ == 0; }
  // Whether all rows have the same scales, as a weight's do in its input's gradient.
  bool rows_share_scales() const { return operand_.scale.rows.is_constant(); }
  // Whether stage() rounds the elements to bf16.
  bool rounds() const { return rounds_; }

  // The elements as they lie: [rows][k] if K is contiguous, else [k][rows].
  Window window(Range rows, Range k) const;
  Lookahead lookahead(Range rows, Range k) const;

  // Widens window(rows, k), rounded as the precision asks. With `fold_scales`, scales that vary
  // along K are multiplied in, which needs `spare` to hold a row of `out`.
  void stage(Range rows, Range k, bool fold_scales, float* out, int64_t stride, float* spare) const;

  // Asks memory for what read_scales() will need, if the rows have a scale each.
  void prefetch_row_scales(Range rows) const;
  // Each row's scale at position k.
  void read_scales(Range rows, int64_t k, float* out) const;
  // The first row's scale at each position of `k`.
  void read_scales_along_k(Range k, float* out) const;
  // The scale of each run of `k`, which starts on a run's edge, laid out as window() is. Along K
  // they are padded with zeros to whole chunks. A row of `out` takes at most the padded_stride of
  // one more than it holds.
  RunScales read_run_scales(Range rows, Range k, float* out) const;

 private:
  void widen_scaled(Range rows, Range k, float* out, int64_t stride) const;
  void fold_scales_along_k(Range rows, Range k, float* out, int64_t stride, float* spare) const;

  const Kernels& kernels_;
  const GemmOperand& operand_;
  const void* data_;
  const void* scale_;
  int64_t run_;
  IndexMap runs_;
  bool rounds_;
};

}  // namespace jax_fp8::cpu
