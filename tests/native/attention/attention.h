// A case for jax_fp8_attention, and its oracle.
#pragma once

#include "support/request.h"

namespace jax_fp8::test {

// Keys or values, as they lie.
struct Stored {
  Array data;
  Shape axes;  // The logical axis at each of its own, after any stack's.
  Array scale = {}, index = {};
  Shape block = {};
  // With a table of pages, logical axis 0 is the pool's, and the others follow it.
  Array pages = {};
  std::string stray = "clamp";

  void add_scale(DType dtype, const Shape& sizes);
};

// In the order `axes` of the logical shape. With `stack` entries if that is not zero.
Stored random_vectors(DType dtype, const Shape& shape, const Shape& axes, int64_t stack = 0);

struct Attend {
  Array query;
  Stored key, value;
  std::vector<Array> biases = {}, masks = {};
  std::string conditions = "", scores = "mul c0";
  std::vector<float> constants = {0.0625};
  DType result = kF32;
  bool gives_logsumexp = true, bf16_weights = false;

  Request request() const;
  // Appends a step that takes a constant.
  void add_step(const std::string& step, float constant);
};

// Grouped heads, with axes (KV head, row, head of its group) and the cache as (position, KV head).
struct Sizes {
  int64_t kv_heads, rows, group, length, depth, value_depth = depth;
};
Attend random_attention(const Sizes& sizes, DType dtype = kE4M3FN, bool along_depth = true);

// In pages of a pool, which `entries` name for every head. `axes` orders pool, KV head, position
// and depth, which are logical axes 0, 1, 4 and 5.
Stored paged_vectors(DType dtype, const Sizes& sizes, int64_t pool, const Shape& axes,
                     const std::vector<double>& entries);

// Row t sees the positions from t + first to t + last.
void add_window(Attend& attend, int32_t first, int32_t last, float fill = -1e30f);

// Runs it, and compares each element with float64. Returns what was launched.
Launches check(const Attend& attend, const Level& level);

}  // namespace jax_fp8::test
