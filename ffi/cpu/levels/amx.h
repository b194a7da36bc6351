// The AMX tile kernel: 32 x 32 sums in tiles 0 to 3, fed by two tiles of each operand.
#pragma once

#include "cpu/levels/avx512_instructions.h"
#include "cpu/simd/tile.h"

namespace jax_fp8::cpu {
namespace {

constexpr int kAmxRows = 32;

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

// Calls body.operator()<tile>(row, col) for each tile of sums in use.
template <bool kTall, bool kWide, typename Body>
JAX_FP8_INLINE void for_each_sum_tile(Body&& body) {
  body.template operator()<0>(0, 0);
  if constexpr (kWide) body.template operator()<1>(0, 16);
  if constexpr (kTall) body.template operator()<2>(16, 0);
  if constexpr (kTall && kWide) body.template operator()<3>(16, 16);
}

// Multiplies 16 words of K, from word `k`, into the sum tiles. The strip takes two thirds of L1, so
// the panel passes through without evicting it, and what is fetched ahead stops in L2.
template <bool kTall, bool kWide>
JAX_FP8_INLINE void amx_step(const float* strip, const float* panel, int64_t k, Lookahead& ahead) {
  load_tile<4>(strip + k, kStripStride);
  stream_tile<6>(panel + k * kGroup, kGroup);
  dot_tiles<0, 4, 6>();
  if constexpr (kWide) {
    stream_tile<7>(panel + k * kGroup + 16, kGroup);
    dot_tiles<1, 4, 7>();
  }
  prefetch_lines<kTall ? 4 : 8, 2>(ahead);
  if constexpr (kTall) {
    load_tile<5>(strip + 16 * kStripStride + k, kStripStride);
    dot_tiles<2, 5, 6>();
    if constexpr (kWide) dot_tiles<3, 5, 7>();
    prefetch_lines<4, 2>(ahead);
  }
}

// Tile registers are not renamed, so the multiplies wait while the next panel's sums load. This
// asks for those ahead of time, two rows a step.
class NextSums {
 public:
  JAX_FP8_INLINE NextSums(const TileArgs& args, int64_t col)
      : row_(args.out + (col + kGroup < args.cols ? col + kGroup : kAmxRows * args.out_stride)),
        stride_(args.out_stride) {}

  JAX_FP8_INLINE void prefetch() {
    JAX_FP8_UNROLL
    for (int i = 0; i < 2; ++i, row_ += stride_) {
      __builtin_prefetch(row_);
      __builtin_prefetch(row_ + kLanes);
    }
  }

 private:
  const float* row_;
  const int64_t stride_;
};

// Without scales the sums continue from memory and return there, with no vector work.
template <bool kTall, bool kWide>
JAX_FP8_INLINE void amx_unscaled(const TileArgs& args, int64_t col, Lookahead& ahead) {
  const float* panel = args.panels + col / kGroup * args.panel_stride;
  float* out = args.out + col;
  const int64_t stride = args.out_stride;
  for_each_sum_tile<kTall, kWide>([&]<int kTile>(int i, int j) {
    if (args.accumulate) return load_tile<kTile>(out + i * stride + j, stride);
    zero_tile<kTile>();
  });
  NextSums next(args, col);
  for (int64_t k = 0; k < args.depth; k += 16) {
    amx_step<kTall, kWide>(args.strip, panel, k, ahead);
    next.prefetch();
  }
  for_each_sum_tile<kTall, kWide>(
      [&]<int kTile>(int i, int j) { store_tile<kTile>(out + i * stride + j, stride); });
}

// Each run's sums leave the tiles for L1. The vector units scale and add them a few rows at a time
// while the tiles multiply the next run, so neither waits for the other.
template <bool kTall, bool kWide>
JAX_FP8_INLINE void amx_scaled(const TileArgs& args, int64_t col, Lookahead& ahead) {
  const float* panel = args.panels + col / kGroup * args.panel_stride;
  alignas(64) float stored[kAmxRows][kGroup];
  Run stored_run{};
  int64_t next_row = args.rows;
  const auto scale_rows = [&](int64_t count) __attribute__((always_inline)) {
    for (const int64_t end = lesser(next_row + count, args.rows); next_row < end; ++next_row) {
      float* out = args.out + next_row * args.out_stride + col;
      JAX_FP8_UNROLL
      for (int j = 0; j < (kWide ? kGroup : kLanes); j += kLanes) {
        finish_sum(stored_run, next_row, col + j, load(stored[next_row] + j), out + j);
      }
    }
  };
  NextSums next(args, col);
  for_each_run(args, [&](const Run& run) __attribute__((always_inline)) {
    for_each_sum_tile<kTall, kWide>([]<int kTile>(int, int) { zero_tile<kTile>(); });
    for (int64_t k = run.start; k < run.start + run.depth; k += 16) {
      amx_step<kTall, kWide>(args.strip, panel, k, ahead);
      next.prefetch();
      // A block of 128 takes four steps.
      scale_rows(kAmxRows / 4);
    }
    scale_rows(kAmxRows);
    for_each_sum_tile<kTall, kWide>(
        [&]<int kTile>(int i, int j) { store_tile<kTile>(stored[i] + j, kGroup); });
    stored_run = run;
    next_row = 0;
  });
  scale_rows(kAmxRows);
}

template <bool kTall, bool kWide>
__attribute__((noinline)) void amx_panel(const TileArgs& given, int64_t col) {
  // Copies, which stay in registers although the tile instructions may touch any memory.
  const TileArgs args = given;
  Lookahead& lookahead = next_lookahead(args);
  Lookahead ahead = lookahead;
  if (args.row_scales.data) {
    amx_scaled<kTall, kWide>(args, col, ahead);
  } else {
    amx_unscaled<kTall, kWide>(args, col, ahead);
  }
  lookahead = ahead;
}

void amx_strip(const TileArgs& args) {
  const bool tall = args.rows > 16;
  for (int64_t col = 0; col < args.cols; col += kGroup) {
    if (col + kLanes < args.cols) {
      tall ? amx_panel<true, true>(args, col) : amx_panel<false, true>(args, col);
    } else {
      tall ? amx_panel<true, false>(args, col) : amx_panel<false, false>(args, col);
    }
  }
}

constexpr TileKernel kAmxKernel = {amx_strip, kAmxRows, [] { configure_tiles(&kTileConfig); },
                                   [] { release_tiles(); }};

}  // namespace
}  // namespace jax_fp8::cpu
