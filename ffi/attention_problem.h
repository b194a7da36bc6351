// A validated call to jax_fp8_attention, reduced to heads whose rows of queries share their keys
// and values. Describing reads no buffer's contents.
#pragma once

#include "index_map.h"
#include "roles.h"
#include "score_program.h"

namespace jax_fp8 {

// What an entry of a page table reads if it names no page of the pool.
enum class Stray : uint8_t { kClamp, kZeros, kNaN };

// Vectors that lie in a pool of pages. Any others are one page, with no table.
struct Pages {
  MappedArray table;  // By head. A head's entries are contiguous.
  int64_t count = 1, positions = 0;
  int64_t stride = 0;  // From one page to the next, in elements.
  IndexMap scales;     // From a page to its first scale.
  Stray stray = Stray::kClamp;
};

// The keys or the values: a vector of `depth` elements at each position.
struct Vectors {
  DType dtype;
  const void* data;
  IndexMap heads;
  int64_t depth;
  // Whether a vector is contiguous. If not, the positions are.
  bool along_depth;
  int64_t stride;     // Of the other axis, in elements.
  MappedArray scale;  // By head, position in a page, and depth.
  Stack stack;
  Pages pages = {};
};

struct AttentionProblem {
  int64_t heads = 1, rows = 1, length;
  Vectors key, value;
  // By head and row. Each row is contiguous.
  MappedArray query, result, logsumexp;
  // By head, row and position. Positions are contiguous, or share one element.
  std::vector<MappedArray> biases, masks;
  ScoreProgram program;
  // Whether the softmax's weights may be rounded to bf16 before they meet the values.
  bool bf16_weights = false;
};

void for_each_address(AttentionProblem& p, auto visit) {
  for (Vectors* v : {&p.key, &p.value}) {
    visit(v->data), visit(v->scale.data), visit(v->stack.index), visit(v->pages.table.data);
  }
  visit(p.query.data), visit(p.result.data), visit(p.logsumexp.data);
  for (MappedArray& bias : p.biases) visit(bias.data);
  for (MappedArray& mask : p.masks) visit(mask.data);
}

AttentionProblem describe_attention(const Call& call);

}  // namespace jax_fp8
