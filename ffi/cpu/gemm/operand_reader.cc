#include "cpu/gemm/operand_reader.h"

#include <algorithm>

namespace jax_fp8::cpu {

OperandReader::OperandReader(const Kernels& kernels, const GemmOperand& operand, int64_t batch,
                             int64_t k_start, WidePrecision precision)
    : kernels_(kernels),
      operand_(operand),
      scale_(
          advance(operand.scale.data, operand.scale.dtype,
                  operand.scale.batch.offset(batch) + operand.group_scales.offset(batch, k_start))),
      run_(operand.scale.cols.run()),
      runs_(operand.scale.cols.by_runs(run_)),
      rounds_(precision == WidePrecision::kBF16 && is_wide(operand.dtype) &&
              operand.dtype != DType::kBF16) {
  data_ =
      advance(operand.data, dtype(),
              operand.stack.offset() + operand.batch.offset(batch) + k_start * operand.k_stride);
}

Window OperandReader::window(Range rows, Range k) const {
  const void* first =
      advance(data_, dtype(), rows.start * operand_.row_stride + k.start * operand_.k_stride);
  if (k_contiguous()) return {dtype(), first, rows.count, k.count, operand_.row_stride};
  return {dtype(), first, k.count, rows.count, operand_.k_stride};
}

Lookahead OperandReader::lookahead(Range rows, Range k) const {
  if (rows.count <= 0 || k.count <= 0) return {};
  const Window w = window(rows, k);
  return {static_cast<const char*>(w.data), w.rows, w.cols * size_of(w.dtype),
          w.stride * size_of(w.dtype)};
}

void OperandReader::stage(Range rows, Range k, bool fold_scales, float* out, int64_t stride,
                          float* spare) const {
  const Window from = window(rows, k);
  if (fold_scales && run_ && k_contiguous() && is_fp8(dtype()) && has_whole_runs(k)) {
    return widen_scaled(rows, k, out, stride);
  }
  kernels_.widen(from, {out, stride, kernels_.group});
  for (int64_t i = 0; rounds_ && i < from.rows; ++i) {
    float* row = out + i * stride;
    kernels_.apply(Op::kRoundBF16, row, row, row, from.cols, row);
  }
  if (!fold_scales || run_ == 0) return;
  if (k_contiguous()) return fold_scales_along_k(rows, k, out, stride, spare);
  for (int64_t i = 0; i < k.count; ++i) {
    if (i == 0 || (k.start + i) % run_ == 0) read_scales(rows, k.start + i, spare);
    float* row = out + i * stride;
    kernels_.apply(Op::kMul, row, spare, spare, rows.count, row);
  }
}

void OperandReader::widen_scaled(Range rows, Range k, float* out, int64_t stride) const {
  constexpr int64_t kRows = 12, kRuns = 64;
  alignas(64) float scales[kRows * padded_stride(kRuns + 1)];
  for (int64_t i = 0; i * kRows < rows.count; ++i) {
    for (int64_t j = 0; j * kRuns * run_ < k.count; ++j) {
      const Range some_rows = piece(rows, kRows, i), some_k = piece(k, kRuns * run_, j);
      float* to = out + i * kRows * stride + (some_k.start - k.start);
      kernels_.widen_scaled(window(some_rows, some_k), read_run_scales(some_rows, some_k, scales),
                            {to, stride, kernels_.group});
    }
  }
}

void OperandReader::fold_scales_along_k(Range rows, Range k, float* out, int64_t stride,
                                        float* spare) const {
  const int64_t first_run = k.start / run_;
  const Range runs{first_run, ceil_div(k.start + k.count, run_) - first_run};
  const int64_t head = std::min(k.count, (first_run + 1) * run_ - k.start);
  const MappedArray& scale = operand_.scale;
  int64_t held = -1;
  for (int64_t i = 0; i < rows.count; ++i) {
    const int64_t offset = scale.rows.offset(rows.start + i);
    if (offset != held) {
      gather(kernels_, scale.dtype, advance(scale_, scale.dtype, offset), runs_, runs, spare);
      held = offset;
    }
    float* row = out + i * stride;
    if (run_ == 1) {
      // A scale for each element, as a row-scaled weight has in its input's gradient.
      const int64_t whole = k.count - k.count % kernels_.group;
      kernels_.apply(Op::kMul, row, spare, spare, whole, row);
      kernels_.scale_runs(row + whole, k.count - whole, spare + whole, 1);
      continue;
    }
    kernels_.scale_runs(row, head, spare, head);
    kernels_.scale_runs(row + head, k.count - head, spare + 1, run_);
  }
}

void OperandReader::prefetch_row_scales(Range rows) const {
  const MappedArray& scale = operand_.scale;
  if (!has_row_scales() || !scale.rows.is_linear() || scale.rows.offset(1) != 1) return;
  const char* first = static_cast<const char*>(advance(scale_, scale.dtype, rows.start));
  for (int64_t at = 0; at < rows.count * size_of(scale.dtype); at += 64) {
    __builtin_prefetch(first + at, 0, 2);
  }
}

void OperandReader::read_scales(Range rows, int64_t k, float* out) const {
  const MappedArray& scale = operand_.scale;
  gather(kernels_, scale.dtype, advance(scale_, scale.dtype, scale.cols.offset(k)), scale.rows,
         rows, out);
}

void OperandReader::read_scales_along_k(Range k, float* out) const {
  gather(kernels_, scale_dtype(), scale_, operand_.scale.cols, k, out);
}

RunScales OperandReader::read_run_scales(Range rows, Range k, float* out) const {
  const MappedArray& scale = operand_.scale;
  const Range runs{k.start / run_, ceil_div(k.count, run_)};
  if (!k_contiguous()) {
    const int64_t stride = padded_stride(rows.count);
    gather(kernels_, scale.dtype, scale_, runs_, runs, scale.rows, rows, out, stride);
    return {out, stride, run_};
  }
  const int64_t stride = round_up(runs.count + 1, 16);
  gather(kernels_, scale.dtype, scale_, scale.rows, rows, runs_, runs, out, stride);
  const int64_t padded = ceil_div(round_up(k.count, kernels_.chunk), run_);
  for (int64_t run = runs.count; run < padded; ++run) {
    for (int64_t i = 0; i < rows.count; ++i) out[i * stride + run] = 0;
  }
  return {out, stride, run_};
}

}  // namespace jax_fp8::cpu
