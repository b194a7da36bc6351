// A validated call to jax_fp8_rows: a program that makes each row of the result from the same row
// of each operand, as a norm or a rotary step does. Describing reads no buffer's contents.
#pragma once

#include "epilogue.h"
#include "index_map.h"

namespace jax_fp8 {

// A thread holds a whole row of every value.
inline constexpr int64_t kMaxRowWidth = 16384;

enum class RowOp : uint8_t { kElementwise, kSum, kSlice, kJoin };

struct RowsProblem {
  // What a step does besides what the program says of it.
  struct Step {
    RowOp op;
    int64_t start = 0;  // Of a slice.
  };

  int64_t rows = 1;
  std::vector<MappedArray> operands;  // By row and column. They are the program's sides.
  Epilogue program;                   // It has no product.
  std::vector<Step> steps;
  std::vector<int64_t> widths;  // Of each of the program's values.
  DType result_dtype;
  void* result;
};

void for_each_address(RowsProblem& p, auto visit) {
  for (MappedArray& operand : p.operands) visit(operand.data);
  visit(p.result);
}

RowsProblem describe_rows(const Call& call);

}  // namespace jax_fp8
