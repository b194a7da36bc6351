// Where an operand's matrices and scales lie. gemm_source.cc defines each `Side`.
#pragma once

#include "numbers.cuh"

// The offset in elements of one matrix of an operand.
template <typename Side>
DEVICE i64 matrix_offset(const Arguments& args, int batch) {
  i64 offset = Side::batch_offset(batch);
  if constexpr (Side::kStackSize > 1) {
    const i64 index = int(load_code<Type::f32>(Side::pointers(args).index, 0));
    offset += lesser(greater<i64>(index, 0), Side::kStackSize - 1) * Side::kStackStride;
  }
  return offset;
}

template <typename Side>
DEVICE float load_scale(const Arguments& args, int batch, int row, int k) {
  const i64 offset = Side::scale_offset(batch, row, k);
  return load_value<Side::kScaleType>(Side::pointers(args).scale, offset);
}

// A scale that changes along K multiplies partial sums. Any other waits for the whole sum.
template <typename Side>
DEVICE float partial_scale(const Arguments& args, int batch, int row, int k) {
  return Side::kScalesPartialSums ? load_scale<Side>(args, batch, row, k) : 1.f;
}
template <typename Side>
DEVICE float final_scale(const Arguments& args, int batch, int row) {
  return Side::kScalesWholeSum ? load_scale<Side>(args, batch, row, 0) : 1.f;
}
