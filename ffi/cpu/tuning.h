// What the planner knows of a level's machines. The records are in runtime/tuning_records.h.
#pragma once

#include "cpu/runtime/caches.h"
#include "formats.h"

namespace jax_fp8::cpu {

// A kernel's time for each element of the weight. Decoding and memory set a floor, and past that
// the time grows with the rows. The unit is a row of a large f32 product.
struct Roofline {
  float floor, per_row;

  constexpr float at(int64_t rows) const { return floor > per_row * rows ? floor : per_row * rows; }
};

// Of each kernel in gemm/plan.cc. They are fitted to the counts of rows at which the kernels were
// timed to overtake each other, and serve only to rank them.
struct Costs {
  Roofline stream_nk = {0, 1.3};
  // Four rows of stream_nk are just under this floor.
  Roofline staged_nk = {5.5, 1.25};
  Roofline stream_kn = {0, 1.1};
  Roofline blocked_f32 = {15, 1};
  // A level that lacks these, or where they never pay, leaves them infinite.
  Roofline paired_nk = {kInfinity, 0}, paired_kn = {kInfinity, 0};
  Roofline tiled_nk = {kInfinity, 0}, tiled_kn = {kInfinity, 0};
  Roofline blocked_bf16 = {kInfinity, 0};
};

struct Tuning {
  // Typical here, and replaced by the machine's own. They size tiles, and change no sum's order.
  Caches caches;
  // KC: the words of K that a blocked product packs at once. A strip that long fits in L1.
  int64_t slice_words;
  // KC where a strip meets few columns, and its rows come from memory. It still fits in L1.
  int64_t narrow_slice_words;
  // Enough strips to pay for bringing shared panels into L2, and the sums fit there beside them.
  int64_t shared_tile_rows = 96;
  Costs costs = {};
  // Multiply-adds that a core does while it reads one byte from memory.
  int64_t multiplies_per_byte;
  // A core takes about as long to read this much as to start a helper.
  int64_t bytes_per_thread = 128 << 10;
  // Whether memory serves one stream in address order faster than several at once, as a Zen's does.
  bool streams_in_order = false;
  // Whether L3 is as slow as a Xeon's, where short tiles wait for their shared panels.
  bool slow_l3 = false;
  // Whether the bf16 tile is so fast that packing panels again beats fetching shared ones.
  bool outruns_l3 = false;
  // Whether three bf16 products, of an f32 operand's exact terms, beat one f32 product.
  bool splits_f32 = false;
  // Whether to use StreamKernel::by_subnormals.
  bool fast_subnormals = false;
};

}  // namespace jax_fp8::cpu
