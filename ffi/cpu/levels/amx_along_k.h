// The AMX kernel for a few rows and an [N][K] weight. Sixteen rows of the weight are decoded a
// chunk at a time, and the tiles multiply each chunk while the next is decoded. So memory, the
// vector units and the tiles all work at once, where a blocked product takes them in turn.
#pragma once

#include "cpu/levels/amx.h"
#include "cpu/levels/bf16_pairs.h"
#include "cpu/simd/squares.h"

namespace jax_fp8::cpu {
namespace {

using Tile = F32[kLanes];

// The panel is [chunk][tile of columns][half of the chunk].
void pack_tiled(const Window& rows, int terms, float* to) {
  const int64_t columns = rows.rows * terms;
  for (int64_t k = 0; k < rows.cols; k += kChunk) {
    const float* row = static_cast<const float*>(rows.data) + k;
    int term = 0;
    for (int64_t first = 0; first < columns; first += kLanes, to += 2 * kLanes * kLanes) {
      Tile* halves = reinterpret_cast<Tile*>(to);
      for (int j = 0; j < kLanes; ++j) {
        U32 pairs[2] = {};
        if (first + j < columns) {
          F32 values[4];
          JAX_FP8_UNROLL
          for (int v = 0; v < 4; ++v) values[v] = (F32)bf16_term(load(row + v * kLanes), term);
          pair_chunk(values, pairs);
          if (++term == terms) term = 0, row += rows.stride;
        }
        halves[0][j] = (F32)pairs[0];
        halves[1][j] = (F32)pairs[1];
      }
      transpose_square(halves[0]);
      transpose_square(halves[1]);
    }
  }
}

// Calls body.operator()<tile>() for tiles 0 to kTiles - 1.
template <int kTiles, typename Body>
JAX_FP8_INLINE void for_each_tile(Body&& body) {
  if constexpr (kTiles > 1) for_each_tile<kTiles - 1>(body);
  body.template operator()<kTiles - 1>();
}

// Decodes the chunk at `k` of `count` weight rows from `n`. MXFP8's scales are multiplied in.
template <DType kType, bool kMx>
__attribute__((noinline)) void decode_chunk(const StreamArgs& args, int64_t n, int64_t count,
                                            int64_t k, Tile* halves) {
  const int64_t stride = args.weight.stride, left = args.weight.cols - k;
  const char* from = static_cast<const char*>(args.weight.data) + n * stride + k;
  const int64_t scale_stride = args.scales.stride;
  const float* scales = kMx ? args.scales.data + n * scale_stride + k / kMxRun : nullptr;
  const auto decode = [&](const char* codes, int64_t j) __attribute__((always_inline)) {
    U32 pairs[2];
    to_bf16<kType>(load<U8>(codes), pairs);
    JAX_FP8_UNROLL
    for (int v = 0; v < 2; ++v) {
      // In both of to_bf16's vectors, the chunk's first block is the lower half.
      if constexpr (kMx)
        pairs[v] = scale_pairs(pairs[v], spread_scales<2>(scales + j * scale_stride));
      halves[v][j] = (F32)pairs[v];
    }
  };
  if (count == kLanes && left >= kChunk) {
    // Near the end of a row, the lines ahead are the start of the next 16 rows.
    constexpr int64_t kAhead = 3 * kChunk;
    const int64_t ahead = left > kAhead ? kAhead : kLanes * stride - k + (kAhead - left) / 64 * 64;
#pragma GCC unroll 4
    for (int j = 0; j < kLanes; ++j, from += stride) {
      __builtin_prefetch(from + ahead);
      decode(from, j);
    }
    return;
  }
  // The rows past `count` keep what they held. Their sums land in the padding of `out`.
  for (int64_t j = 0; j < count; ++j, from += stride) {
    for_each_piece<kChunk>(from, lesser<int64_t>(left, kChunk),
                           [&](const char* codes, int64_t) { decode(codes, j); });
  }
}

using DecodeChunk = void(const StreamArgs&, int64_t, int64_t, int64_t, Tile*);

// The sums of up to 16 weight rows from `n` with kTiles tiles of columns, which use tile registers
// 0 to 3. The weight takes 4 and 5, and the panel 6 and 7.
template <int kTiles>
void multiply_tiled(const StreamArgs& args, DecodeChunk* decode, int64_t n, Tile* totals) {
  const int64_t count = lesser<int64_t>(kLanes, args.weight.rows - n), depth = args.weight.cols;
  const bool scaled = args.scales.data && args.scales.run != kMxRun;
  const int64_t run = scaled ? args.scales.run : depth;
  const auto words = [](const Tile& tile) { return reinterpret_cast<const float*>(tile); };
  const Tile* panel = reinterpret_cast<const Tile*>(args.few);
  alignas(64) Tile decoded[2][2], stored[kTiles];
  Tile* sums = scaled ? stored : totals;
  const auto add_run = [&](int64_t index) {
    const float* scale = args.scales.data + n * args.scales.stride + index;
    for (int64_t j = 0; j < count; ++j, scale += args.scales.stride) {
      JAX_FP8_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        totals[t][j] = multiply_add(stored[t][j], splat(*scale), index ? totals[t][j] : F32{});
      }
    }
  };
  decode(args, n, count, 0, decoded[0]);
  int64_t index = 0;
  for (int64_t start = 0; start < depth; start += run, ++index) {
    for_each_tile<kTiles>([]<int kTile>() { zero_tile<kTile>(); });
    for (int64_t k = start; k < lesser(start + run, depth); k += kChunk) {
      const int64_t now = k / kChunk % 2;
      if (k + kChunk < depth) decode(args, n, count, k + kChunk, decoded[1 - now]);
      load_tile<4>(words(decoded[now][0]), kLanes);
      load_tile<5>(words(decoded[now][1]), kLanes);
      for_each_tile<kTiles>([&]<int kTile>() {
        stream_tile<6>(words(*panel++), kLanes);
        dot_tiles<kTile, 4, 6>();
        stream_tile<7>(words(*panel++), kLanes);
        dot_tiles<kTile, 5, 7>();
      });
    }
    // The run before this one has long been stored, so reading it does not wait for the tiles.
    if (index > 0) add_run(index - 1);
    for_each_tile<kTiles>(
        [&]<int kTile>() { store_tile<kTile>(reinterpret_cast<float*>(sums[kTile]), kLanes); });
  }
  if (scaled) add_run(index - 1);
}

bool amx_staged(const StreamArgs& args) {
  DecodeChunk* decode = nullptr;
  with_fp8_or(args.weight.dtype, [&]<DType kType>() {
    decode = args.scales.run == kMxRun ? decode_chunk<kType, true> : decode_chunk<kType, false>;
  });
  constexpr int kMostTiles = kMaxTiledColumns / kLanes;
  const int64_t tiles = ceil_div(args.few_rows * args.terms, kLanes);
  alignas(64) Tile totals[kMostTiles] = {};
  configure_tiles(&kTileConfig);
  for (int64_t n = 0; n < args.weight.rows; n += kLanes) {
    with_count<kMostTiles>(tiles,
                           [&]<int kTiles>() { multiply_tiled<kTiles>(args, decode, n, totals); });
    for (int64_t t = 0; t < tiles; ++t) transpose_square(totals[t]);
    for (int64_t i = 0; i < args.few_rows; ++i) {
      float* out = args.out + i * args.out_stride + n;
      F32 sum = load(out);
      // The smallest term first.
      for (int64_t j = (i + 1) * args.terms - 1; j >= i * args.terms; --j)
        sum += totals[j / kLanes][j % kLanes];
      store(out, sum);
    }
  }
  release_tiles();
  return true;
}

constexpr StreamKernel kAmxAlongK = {.run = amx_staged, .pack_tiles = pack_tiled};

}  // namespace
}  // namespace jax_fp8::cpu
