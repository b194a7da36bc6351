// What the planner knows of each level's machines. The AVX2 record comes from timings on Zen 3,
// the plain AVX-512 one from Skylake and Ice Lake, the BF16 one from Zen 4 and 5, and the AMX one
// from Sapphire Rapids. The others follow from published cache sizes and instruction rates.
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
  Roofline blocked_f32 = {15, 1};
  // A level that lacks these, or where they never pay, leaves them infinite.
  Roofline paired_nk = {kInfinity, 0}, tiled_nk = {kInfinity, 0}, blocked_bf16 = {kInfinity, 0};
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
  // A core takes about as long to read this much as to wake another.
  int64_t bytes_per_thread = 256 << 10;
  // Whether L3 is as slow as a Xeon's, where short tiles wait for their shared panels.
  bool slow_l3 = false;
  // Whether the bf16 tile is so fast that packing panels again beats fetching shared ones.
  bool outruns_l3 = false;
  // Whether three bf16 products, of an f32 operand's exact terms, beat one f32 product.
  bool splits_f32 = false;
  // Whether to use StreamKernel::by_subnormals.
  bool fast_subnormals = false;
};

inline constexpr Tuning kPortableTuning = {.caches = {32 << 10, 256 << 10},
                                           .slice_words = 256,
                                           .narrow_slice_words = 1024,
                                           .multiplies_per_byte = 2};

// Zen 2 and 3, and Intel's cores without AVX-512.
inline constexpr Tuning kAvx2Tuning = {.caches = {32 << 10, 512 << 10},
                                       .slice_words = 256,
                                       .narrow_slice_words = 1024,
                                       .multiplies_per_byte = 4};

// Neoverse and Apple cores. A vector has only four lanes, so a blocked product fills them early.
inline constexpr Tuning kNeonTuning = {.caches = {64 << 10, 1 << 20},
                                       .slice_words = 512,
                                       .narrow_slice_words = 1024,
                                       .costs = {.blocked_f32 = {7.5, 1}},
                                       .multiplies_per_byte = 2};

// Skylake to Ice Lake. L3 is slow, so a long slice pays: a tile's sums go there less often.
inline constexpr Tuning kAvx512fTuning = {.caches = {32 << 10, 1 << 20},
                                          .slice_words = 512,
                                          .narrow_slice_words = 512,
                                          .costs = {.blocked_f32 = {20, 1}},
                                          .multiplies_per_byte = 8,
                                          .slow_l3 = true};

// Zen 4 and 5, where vdpbf16ps does twice the work of an f32 multiply-add.
inline constexpr Tuning kAvx512Tuning = {
    .caches = {32 << 10, 1 << 20},
    .slice_words = 256,
    .narrow_slice_words = 256,
    .costs = {.staged_nk = {10.5, 1.25}, .paired_nk = {0, 0.55}, .blocked_bf16 = {9.25, 0.42}},
    .multiplies_per_byte = 8};

// Sapphire Rapids and later. A strip of 32 rows by 256 words is two thirds of L1. One or two rows
// stream in f32, since vdpbf16ps is slow here.
inline constexpr Tuning kAmxTuning = {.caches = {48 << 10, 2 << 20},
                                      .slice_words = 256,
                                      .narrow_slice_words = 256,
                                      .shared_tile_rows = 256,
                                      .costs = {.tiled_nk = {3, 0.1}, .blocked_bf16 = {9.25, 0.15}},
                                      .multiplies_per_byte = 32,
                                      .slow_l3 = true,
                                      .outruns_l3 = true,
                                      .splits_f32 = true};

}  // namespace jax_fp8::cpu
