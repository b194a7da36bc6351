// What the planner knows of each level's machines. The AVX2 record comes from timings on Zen 3,
// the plain AVX-512 one from Skylake and Ice Lake, the BF16 one from Zen 4 and 5, and the AMX one
// from Sapphire Rapids. The others follow from published cache sizes and instruction rates.
#pragma once

#include "cpu/tuning.h"

namespace jax_fp8::cpu {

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
                                       .costs = {.stream_kn = {0, 1.5}, .blocked_f32 = {7.5, 1}},
                                       .multiplies_per_byte = 2};

// Skylake to Ice Lake. L3 is slow, so a long slice pays: a tile's sums go there less often.
inline constexpr Tuning kAvx512fTuning = {.caches = {32 << 10, 1 << 20},
                                          .slice_words = 512,
                                          .narrow_slice_words = 512,
                                          .costs = {.blocked_f32 = {20, 1}},
                                          .multiplies_per_byte = 8,
                                          .slow_l3 = true};

// Zen 4 and 5, where vdpbf16ps does twice the work of an f32 multiply-add.
inline constexpr Tuning kAvx512Tuning = {.caches = {32 << 10, 1 << 20},
                                         .slice_words = 384,
                                         .narrow_slice_words = 256,
                                         .costs = {.staged_nk = {10.5, 1.25},
                                                   .paired_nk = {0, 0.55},
                                                   .paired_kn = {0, 0.47},
                                                   .blocked_bf16 = {9.25, 0.42}},
                                         .multiplies_per_byte = 8,
                                         .streams_in_order = true};

// Sapphire Rapids and later. A strip of 32 rows by 256 words is two thirds of L1. One or two rows
// stream in f32, since vdpbf16ps is slow here.
inline constexpr Tuning kAmxTuning = {
    .caches = {48 << 10, 2 << 20},
    .slice_words = 256,
    .narrow_slice_words = 256,
    .shared_tile_rows = 256,
    .costs = {.tiled_nk = {3, 0.1}, .tiled_kn = {3, 0.1}, .blocked_bf16 = {9.25, 0.15}},
    .multiplies_per_byte = 32,
    .slow_l3 = true,
    .outruns_l3 = true,
    .splits_f32 = true};

}  // namespace jax_fp8::cpu
