// A validated call to jax_fp8_attention, reduced to heads whose rows of queries share their keys
// and values. Describing reads no buffer's contents.
#pragma once

#include "index_map.h"
#include "roles.h"
#include "score_program.h"

namespace jax_fp8 {

// The keys or the values: a vector of `depth` elements at each position.
struct Vectors {
  DType dtype;
  const void* data;
  IndexMap heads;
  int64_t depth;
  // Whether a vector is contiguous. If not, the positions are.
  bool along_depth;
  int64_t stride;     // Of the other axis, in elements.
  MappedArray scale;  // By head, position and depth.
  Stack stack;
};

struct AttentionProblem {
  int64_t heads = 1, rows = 1, length;
  Vectors key, value;
  // By head and row. Each row is contiguous.
  MappedArray query, result, logsumexp;
  // By head, row and position. Positions are contiguous, or share one element.
  std::vector<MappedArray> biases, masks;
  ScoreProgram program;
};

AttentionProblem describe_attention(const Call& call);

}  // namespace jax_fp8
