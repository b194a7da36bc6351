// The AMX kernel for a few rows and a [K][N] weight, whose rows interleave into the tiles' right
// operand as they are decoded. The tiles multiply one chunk of a slab while the next is decoded.
#pragma once

#include "cpu/levels/amx_along_k.h"
#include "cpu/simd/stream_along_n.h"

namespace jax_fp8::cpu {
namespace {

// The rows of the weight that one tile multiply takes.
constexpr int64_t kTileDepth = 2 * kLanes;

// The tiles are [32 of K][term of a row].
void pack_term_rows(const Window& rows, int terms, float* to) {
  const int64_t count = rows.rows * terms, padding = round_up(count, kLanes) - count;
  for (int64_t k = 0; k < rows.cols; k += kTileDepth) {
    for (int64_t i = 0; i < rows.rows; ++i) {
      const float* row = static_cast<const float*>(rows.data) + i * rows.stride + k;
      for (int term = 0; term < terms; ++term, to += kLanes) {
        store(to, every_other<1>((U16)bf16_term(load(row), term),
                                 (U16)bf16_term(load(row + kLanes), term)));
      }
    }
    for (int64_t i = 0; i < padding; ++i, to += kLanes) store(to, F32{});
  }
}

// Decodes the words from `first` to `end` of the slab's chunk at `col`. Past the slab's edges they
// are zero.
template <DType kType>
__attribute__((noinline)) void decode_words(const Window& slab, int64_t col, int64_t first,
                                            int64_t end, Columns* out, SlabFetcher<2>& next_slab) {
  SlabFetcher<2> next = next_slab;
  const int64_t stride = slab.stride, cols = lesser<int64_t>(kChunk, slab.cols - col);
  const char* from = static_cast<const char*>(slab.data) + 2 * first * stride + col;
  const int64_t whole = cols == kChunk ? lesser(end, slab.rows / 2) : 0;
  int64_t word = first;
  for (; word < whole; ++word, from += 2 * stride) {
    next.fetch();
    pair_two_rows<kType>(from, from + stride, out[word]);
  }
  for (; word < end; ++word, from += 2 * stride) {
    alignas(64) char tails[2][kChunk] = {};
    for (int i = 0; i < 2 && 2 * word + i < slab.rows; ++i)
      __builtin_memcpy(tails[i], from + i * stride, cols);
    pair_two_rows<kType>(tails[0], tails[1], out[word]);
  }
  next_slab = next;
}

using DecodeWords = void(const Window&, int64_t, int64_t, int64_t, Columns*, SlabFetcher<2>&);

// Sixteen terms' sums over one chunk, which have left the tiles and wait to join the totals.
struct StoredSums {
  alignas(64) Columns sums[kLanes];
  int64_t col = -1, first_term = 0;

  void add_to_totals(const StreamArgs& args, const float* scales) const {
    if (col < 0) return;
    Columns scale;
    JAX_FP8_UNROLL
    for (int v = 0; v < 4; ++v) scale[v] = scales ? load(scales + col + v * kLanes) : splat(1);
    float* totals = args.partial + col * args.few_rows + first_term / args.terms * kChunk;
    const int64_t count = lesser<int64_t>(kLanes, args.few_rows * args.terms - first_term);
    for (int i = 0, term = first_term % args.terms; i < count; ++i) {
      JAX_FP8_UNROLL
      for (int v = 0; v < 4; ++v) {
        store(totals + v * kLanes, multiply_add(sums[i][v], scale[v], load(totals + v * kLanes)));
      }
      if (++term == args.terms) term = 0, totals += kChunk;
    }
  }
};

// The sums take tile registers 0 to 3, the rows 4, and the weight 5 to 7.
void sweep_tiles(const StreamArgs& args, const Slab& slab, DecodeWords* decode) {
  const Window& codes = slab.weight;
  SlabFetcher<2> next(codes, codes.rows);
  const int64_t tiles = ceil_div(args.few_rows * args.terms, kLanes),
                steps = ceil_div(codes.rows, kTileDepth);
  const int64_t words = steps * kLanes, share = ceil_div(kLanes, tiles);
  const float* few = args.few + slab.k / kTileDepth * tiles * kLanes * kLanes;
  alignas(64) Columns decoded[2][kSlabWords];
  StoredSums stored;
  decode(codes, 0, 0, words, decoded[0], next);
  for (int64_t col = 0, now = 0; col < codes.cols; col += kChunk, now = 1 - now) {
    int64_t next_word = col + kChunk < codes.cols ? 0 : words;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      for_each_tile<4>([]<int kTile>() { zero_tile<kTile>(); });
      for (int64_t step = 0; step < steps; ++step) {
        load_tile<4>(few + (step * tiles + tile) * kLanes * kLanes, kLanes);
        const float* pairs = reinterpret_cast<const float*>(decoded[now] + step * kLanes);
        for_each_tile<4>([&]<int kTile>() {
          load_tile<5 + kTile % 3>(pairs + kTile * kLanes, kChunk);
          dot_tiles<kTile, 4, 5 + kTile % 3>();
        });
        const int64_t end = lesser(next_word + share, words);
        if (next_word < end) decode(codes, col + kChunk, next_word, end, decoded[1 - now], next);
        next_word = end;
      }
      // The sums before these have long been stored, so reading them does not wait for the tiles.
      stored.add_to_totals(args, slab.scales);
      for_each_tile<4>([&]<int kTile>() {
        store_tile<kTile>(reinterpret_cast<float*>(&stored.sums[0][kTile]), kChunk);
      });
      stored.col = col, stored.first_term = tile * kLanes;
    }
  }
  stored.add_to_totals(args, slab.scales);
}

bool amx_along_n(const StreamArgs& args) {
  // Each tile of terms visits the totals once a slab, so several pay for a deeper one.
  const int64_t depth = args.few_rows * args.terms > kLanes ? 2 * kSlabWords : kSlabWords;
  configure_tiles(&kTileConfig);
  with_fp8_or(args.weight.dtype, [&]<DType kType>() {
    for_each_slab<PairedOrder>(
        args, depth, [&](const Slab& slab) { sweep_tiles(args, slab, decode_words<kType>); });
  });
  release_tiles();
  finish_totals<PairedOrder>(args, 1);
  return true;
}

constexpr StreamKernel kAmxAlongN = {.run = amx_along_n, .pack_tiles = pack_term_rows};

}  // namespace
}  // namespace jax_fp8::cpu
