// A validated call to jax_fp8_gemm, reduced to a batch of M x N x K products. Describing reads
// no buffer's contents, so every backend shares it.
#pragma once

#include "epilogue.h"
#include "index_map.h"
#include "roles.h"
#include "row_groups.h"

namespace jax_fp8 {

// What the precision attribute asks of the arithmetic.
enum class Accumulation : uint8_t {
  kFast,      // FP8 tensor cores may keep their own short sums.
  kPromoted,  // They may, if the sums move to f32 every 128 of K.
  kF32,       // True f32 sums.
};
enum class WidePrecision : uint8_t {
  kBF16,  // A wide operand is rounded to bf16.
  kTF32,  // It keeps at least 11 significant bits.
  kF32,   // It keeps every bit.
};

// One side of the product, as rows of length K.
struct GemmOperand {
  DType dtype;
  const void* data;
  IndexMap batch;
  int64_t row_stride, k_stride;  // In elements. At least one is 1.
  MappedArray scale;             // Its columns run along K.
  Stack stack;
  GroupScales group_scales;  // If the problem's groups cut K.

  bool k_contiguous() const { return k_stride == 1; }
};

struct GemmProblem {
  int64_t batch = 1, m = 1, n = 1, k = 1;
  GemmOperand lhs, rhs;
  // A second rhs, laid out alike. The epilogue reads its product as one more side, after the rest.
  std::optional<GemmOperand> gate;
  Accumulation accumulation;
  WidePrecision wide_precision;

  // If grouped, batch entry g multiplies only the next group_sizes[g] rows of the one lhs.
  bool grouped = false;
  // Or else entry g may sum over only the next group_sizes[g] of K, in operands that all share.
  bool groups_cut_k = false;
  const int32_t* group_sizes = nullptr;

  Epilogue epilogue;
  std::vector<MappedArray> sides;
  std::vector<MappedArray> results;  // Columns are contiguous, and rows evenly spaced.

  int weights() const { return gate ? 2 : 1; }
};

// Calls visit(pointer) on every pointer to a buffer.
void for_each_address(GemmProblem& p, auto visit) {
  const auto of_operand = [&](GemmOperand& x) {
    visit(x.data), visit(x.scale.data), visit(x.stack.index);
  };
  of_operand(p.lhs), of_operand(p.rhs);
  if (p.gate) of_operand(*p.gate);
  visit(p.group_sizes);
  for (MappedArray& side : p.sides) visit(side.data);
  for (MappedArray& result : p.results) visit(result.data);
}

GemmProblem describe_gemm(const Call& call);
// One product of jax_fp8_multi_gemm, which may have a gate. Its lhs is always the problem's.
GemmProblem describe_member_gemm(const Call& call);

}  // namespace jax_fp8
