// The few-row kernel for a [K][N] weight. Each weight is decoded in registers and used at once.
#pragma once

#include "cpu/simd/codes.h"

namespace jax_fp8::cpu {
namespace {

// Rows of a [K][N] weight that pass through the sums before those go back to cache.
constexpr int kRowsPerSweep = 8;

// Adds `depth` rows of a [K][N] weight, from row `k`, to the partial sums of kRows rows from `row`.
template <typename Decode, DType kType, int kRows>
JAX_FP8_INLINE void sweep(const StreamArgs& args, int64_t row, int64_t k, int64_t depth,
                          Decode& decoder) {
  constexpr int64_t kBytes = kChunk * size_of(kType);
  const int64_t stride = args.weight.stride * size_of(kType);
  const int64_t few_stride = args.few_stride, out_stride = args.out_stride;
  const char* weight = static_cast<const char*>(args.weight.data) + k * stride;
  const float* few = args.few + row * few_stride + k;
  float* partial = args.partial + row * out_stride;
  const auto step = [&](const char* from, int64_t from_stride) __attribute__((always_inline)) {
    // The next sweep's lines go to L2. In L1 they would push out the sums.
    JAX_FP8_UNROLL
    for (int d = kRowsPerSweep; d < 2 * kRowsPerSweep; ++d) {
      for (int line = 0; line < kBytes; line += 64)
        __builtin_prefetch(weight + d * stride + line, 0, 2);
    }
    F32 sums[kRows][4];
    JAX_FP8_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) {
      sums[i / 4][i % 4] = load(partial + i / 4 * out_stride + i % 4 * kLanes);
    }
    for (int64_t d = 0; d < depth; ++d, from += from_stride) {
      F32 w[4];
      decoder.chunk(from, w);
      JAX_FP8_UNROLL
      for (int i = 0; i < 4 * kRows; ++i) {
        F32& sum = sums[i / 4][i % 4];
        sum = accumulate(w[i % 4], splat(few[i / 4 * few_stride + d]), sum);
      }
    }
    JAX_FP8_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) {
      store(partial + i / 4 * out_stride + i % 4 * kLanes, sums[i / 4][i % 4]);
    }
  };
  int64_t left = args.weight.cols;
  for (; left >= kChunk; left -= kChunk, weight += kBytes, partial += kChunk) step(weight, stride);
  if (left > 0) {
    alignas(64) char tails[kRowsPerSweep][kBytes] = {};
    for (int64_t d = 0; d < depth; ++d) {
      __builtin_memcpy(tails[d], weight + d * stride, left * size_of(kType));
    }
    step(tails[0], kBytes);
  }
}

// Moves one run's sums, which are in split_pairs order, to `out`, and clears them.
JAX_FP8_INLINE void flush_partial(const StreamArgs& args, const float* scales, float factor) {
  for (int64_t i = 0; i < args.few_rows; ++i) {
    float* partial = args.partial + i * args.out_stride;
    float* out = args.out + i * args.out_stride;
    for (int64_t j = 0; j < args.weight.cols; j += kGroup) {
      const F32 even = load(partial + j) * factor, odd = load(partial + j + kLanes) * factor;
      const F32 sums[2] = {
          shuffle<[](int l) { return l % 2 * kLanes + l / 2; }>(even, odd),
          shuffle<[](int l) { return l % 2 * kLanes + (kLanes + l) / 2; }>(even, odd)};
      for (int v = 0; v < 2; ++v) {
        const int64_t at = j + v * kLanes;
        store(out + at,
              multiply_add(sums[v], scales ? load(scales + at) : splat(1), load(out + at)));
        store(partial + at, F32{});
      }
    }
  }
}

template <template <DType> class LevelDecoder>
bool stream_along_n(const StreamArgs& args) {
  bool clean = true;
  __builtin_memset(args.partial, 0, args.few_rows * args.out_stride * sizeof(float));
  with_fp8_or<DType::kBF16>(args.weight.dtype, [&]<DType kType>() __attribute__((noinline)) {
    constexpr int kRowsAtOnce = kRegisters / 8;
    using Decode = LevelDecoder<kType>;
    Decode decoder;
    const int64_t run = args.scales.data ? args.scales.run : args.weight.rows;
    const float* scales = args.scales.data;
    for (int64_t start = 0; start < args.weight.rows; start += run) {
      const int64_t end = lesser(start + run, args.weight.rows);
      for (int64_t k = start; k < end; k += kRowsPerSweep) {
        const int64_t depth = lesser<int64_t>(kRowsPerSweep, end - k);
        for (int64_t row = 0; row < args.few_rows; row += kRowsAtOnce) {
          with_count<kRowsAtOnce>(args.few_rows - row,
                                  [&]<int kRows>() __attribute__((always_inline)) {
                                    sweep<Decode, kType, kRows>(args, row, k, depth, decoder);
                                  });
        }
      }
      flush_partial(args, scales, Decode::kChunkFactor);
      if (scales) scales += args.scales.stride;
    }
    clean = !decoder.met_nan();
  });
  return clean;
}

}  // namespace
}  // namespace jax_fp8::cpu
