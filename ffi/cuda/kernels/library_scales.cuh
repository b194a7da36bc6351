// Copies both operands' scales to the workspace as cuBLASLt reads them: in f32, with one for each
// step of 128 of K. A thread writes one.
#pragma once

#include "gemm_operands.cuh"

// A block's steps lie together, padded to a multiple of 4. Otherwise a step's rows lie together.
template <typename Side, Scales kScales>
DEVICE void copy_scale(const Arguments& args, u32 rows, u32 index, i64 offset) {
  constexpr u32 kPaddedSteps = ceil_div(kSteps, 4) * 4;
  constexpr bool kBlocks = kScales == Scales::blocks;
  const u32 row = kBlocks ? index / kPaddedSteps * 128 : index % rows;
  const u32 step = kBlocks ? lesser<u32>(index % kPaddedSteps, kSteps - 1) : index / rows;
  if (row >= rows || step >= kSteps) return;
  constexpr bool kScaled = Side::kScalesPartialSums || Side::kScalesWholeSum;
  const float scale = kScaled ? load_scale<Side>(args, 0, row, 128 * step) : 1.f;
  store_code<Type::f32>(args.workspace, offset + index, as_bits(scale));
}

KERNEL(jax_fp8_library_scales, kThreads, 1) {
  const u32 index = block_index() * kThreads + thread_index();
  if (index < kRhsCount) {
    copy_scale<Rhs, kRhsScales>(args, kN, index, 0);
  } else {
    copy_scale<Lhs, kLhsScales>(args, args.extents.rows, index - kRhsCount, kLhsOffset);
  }
}
