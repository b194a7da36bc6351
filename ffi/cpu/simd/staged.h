// The kernel for more rows than a stream kernel's registers hold, but too few to fill a blocked
// kernel's vectors. A few rows of an [N][K] weight are decoded into L1, and then meet every row in
// dot products along K. Nothing is transposed or padded, so the time is linear in the rows.
#pragma once

#include "cpu/simd/packing.h"

namespace jax_fp8::cpu {
namespace {

// Their sums, one vector of each row, and one of the weight fill the register file.
constexpr int kDotColumns = 4, kDotRows = kRegisters == 32 ? 6 : 3;
// The decoded slice and the rows that pass it stay in a 32 KiB L1.
constexpr int64_t kDotDepth = 1024;
// An odd number of lines, so that the slice's rows fall in different cache sets.
using DecodedSlice = float[kDotColumns][kDotDepth + 16];

// Decodes `depth` elements of weight row `n` from `k`, padded with zeros to whole chunks. Unless
// they are scaled, they are still divided by kChunkFactor.
template <typename Decode, DType kType>
JAX_FP8_INLINE void decode_row(const StreamArgs& args, int64_t n, int64_t k, int64_t depth,
                               float* out, Decode& decoder) {
  const void* from = advance(args.weight.data, kType, n * args.weight.stride + k);
  const auto decode = [&](float factor, auto next_scale) __attribute__((always_inline)) {
    const auto piece = [&](const char* codes, int64_t) __attribute__((always_inline)) {
      F32 w[4];
      decoder.chunk(codes, w);
      // Not a loop, for which GCC would also store `w` on the stack.
      const auto first = next_scale(), second = next_scale();
      store(out, w[0] * factor * first);
      store(out + kLanes, w[1] * factor * first);
      store(out + 2 * kLanes, w[2] * factor * second);
      store(out + 3 * kLanes, w[3] * factor * second);
      out += kChunk;
    };
    for_each_piece<kChunk * size_of(kType)>(from, depth * size_of(kType), piece);
  };
  if (!args.scales.data) return decode(1, [] { return 1.f; });
  // The factor goes first, or a tiny scale would underflow.
  const float* scales = args.scales.data + n * args.scales.stride;
  if constexpr (kGroup > kNvRun) {
    if (args.scales.run == kNvRun) {
      constexpr int kRuns = kGroup / kNvRun;
      int64_t group = k / kGroup;
      return decode(Decode::kChunkFactor, [&]() __attribute__((always_inline)) {
        return spread_scales<kRuns>(scales + kRuns * group++);
      });
    }
  }
  ScaleCursor scale(scales, args.scales.run, k);
  decode(Decode::kChunkFactor, [&]() __attribute__((always_inline)) { return scale.next(kGroup); });
}

// Adds the lanes of each of the four vectors, and leaves the totals in the first four lanes.
JAX_FP8_INLINE F32 sum_each(const F32 (&v)[kDotColumns]) {
  const auto add_halves = [](F32 a, F32 b) {
    return interleave_fours<0>(a, b) + interleave_fours<1>(a, b);
  };
  F32 sums = add_halves(add_halves(v[0], v[2]), add_halves(v[1], v[3]));
  if constexpr (kLanes > 8) sums += shuffle<[](int j) { return j ^ 8; }>(sums, sums);
  if constexpr (kLanes > 4) sums += shuffle<[](int j) { return j ^ 4; }>(sums, sums);
  return sums;
}

template <int kRows>
__attribute__((noinline)) void dot_slice(const float* few, int64_t few_stride,
                                         const DecodedSlice& weight, int64_t depth, float factor,
                                         float* out, int64_t out_stride, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  F32 sums[kRows][kDotColumns] = {};
  for (int64_t start = 0; start < depth; start += kChunk) {
    // As many lines as this step uses, so that even one pass over the slice fetches the next.
    prefetch_lines<kDotColumns * kChunk / 64>(ahead);
    JAX_FP8_UNROLL
    for (int v = 0; v < 4; ++v) {
      const int64_t k = start + v * kLanes;
      F32 rows[kRows];
      JAX_FP8_UNROLL
      for (int i = 0; i < kRows; ++i) rows[i] = load(few + i * few_stride + k);
      JAX_FP8_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        F32 w = load(weight[j] + k);
        pin(w);
        JAX_FP8_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i][j] = accumulate(w, rows[i], sums[i][j]);
      }
    }
  }
  lookahead = ahead;
  using Four = Vector<float, kDotColumns>;
  JAX_FP8_UNROLL
  for (int i = 0; i < kRows; ++i, out += out_stride) {
    const F32 totals = sum_each(sums[i]);
    store(out, load<Four>(out) + load<Four>(&totals) * factor);
  }
}

// Adds one slice's dot products with every row.
JAX_FP8_INLINE void meet_rows(const StreamArgs& args, const DecodedSlice& slice, int64_t n,
                              int64_t k, int64_t depth, float factor, Lookahead& ahead) {
  for (int64_t row = 0; row < args.few_rows;) {
    // A single row has too few sums to hide the latency, so two and two beat three and one.
    const int64_t left = args.few_rows - row;
    with_count<kDotRows>(left == kDotRows + 1 ? left / 2 : left, [&]<int kRows>() {
      dot_slice<kRows>(args.few + row * args.few_stride + k, args.few_stride, slice, depth, factor,
                       args.out + row * args.out_stride + n, args.out_stride, ahead);
      row += kRows;
    });
  }
}

template <template <DType> class LevelDecoder>
bool staged_along_k(const StreamArgs& given) {
  bool clean = true;
  with_fp8_or<DType::kBF16>(given.weight.dtype, [&]<DType kType>() {
    // A copy, because the stores below could alias the original.
    const StreamArgs args = given;
    const Window& weight = args.weight;
    using Decode = LevelDecoder<kType>;
    Decode decoder;
    alignas(64) DecodedSlice slice;
    // Memory is fastest in address order, so a pass takes as much of K as L2 holds of the rows.
    const int64_t span =
        greater<int64_t>(args.l2_floats / kDotDepth / args.few_rows, 1) * kDotDepth;
    const auto source = [&](int64_t n, int64_t k) -> Lookahead {
      if (n >= weight.rows) n = 0, k += span;
      if (k >= weight.cols) return {};
      return {static_cast<const char*>(advance(weight.data, kType, n * weight.stride + k)),
              lesser<int64_t>(kDotColumns, weight.rows - n),
              lesser(span, weight.cols - k) * size_of(kType), weight.stride * size_of(kType)};
    };
    for (int64_t start = 0; start < weight.cols; start += span) {
      for (int64_t n = 0; n < weight.rows; n += kDotColumns) {
        Lookahead ahead = source(n + kDotColumns, start);
        for (int64_t k = start; k < lesser(start + span, weight.cols); k += kDotDepth) {
          const int64_t depth = lesser(kDotDepth, weight.cols - k);
          // Past the last row, that row is decoded again; its sums land in the padding of `out`.
          for (int j = 0; j < kDotColumns; ++j) {
            decode_row<Decode, kType>(args, lesser(n + j, weight.rows - 1), k, depth, slice[j],
                                      decoder);
          }
          meet_rows(args, slice, n, k, depth, args.scales.data ? 1 : Decode::kChunkFactor, ahead);
        }
      }
    }
    clean = !decoder.met_non_finite();
  });
  return clean;
}

}  // namespace
}  // namespace jax_fp8::cpu
