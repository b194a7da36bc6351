// Attention's two products for a few rows. Each key or value is decoded in registers and used at
// once by every head that shares it.
#pragma once

#include "cpu/simd/packing.h"

namespace jax_fp8::cpu {
namespace {

JAX_FP8_INLINE const char* vector_at(const FewArgs& args, int64_t stride, int64_t row) {
  return args.places ? args.places[row]
                     : static_cast<const char*>(args.vectors.data) + row * stride;
}

// A group of elements, divided by kFactor where that saves the decoder a multiply.
template <typename Decode>
struct QuickDecoder {
  static constexpr bool kIsUnscaled = requires { &Decode::unscaled_group; };
  static constexpr float kFactor = [] {
    if constexpr (kIsUnscaled) return Decode::kChunkFactor;
    return 1.f;
  }();

  static JAX_FP8_INLINE void group(const char* from, F32 (&out)[2]) {
    if constexpr (kIsUnscaled) {
      Decode::unscaled_group(from, out);
    } else {
      Decode::group(from, out);
    }
  }
};

// The first four lanes are the sums of the lanes of each vector.
JAX_FP8_INLINE F32 sum_lanes_of_four(const F32 (&v)[4]) {
  const auto fold_pair = [](F32 a, F32 b) __attribute__((always_inline)) {
    return interleave_fours<0>(a, b) + interleave_fours<1>(a, b);
  };
  F32 sums = fold_pair(fold_pair(v[0], v[2]), fold_pair(v[1], v[3]));
  if constexpr (kLanes > 8) sums += shuffle<[](int i) { return (i + 8) % kLanes; }>(sums, sums);
  if constexpr (kLanes > 4) sums += shuffle<[](int i) { return (i ^ 4) % kLanes; }>(sums, sums);
  return sums;
}

template <typename Decode, DType kType, int kRows>
__attribute__((noinline)) void dot_rows(const FewArgs args) {
  constexpr int64_t kBytes = kGroup * size_of(kType);
  const int64_t stride = args.vectors.stride * size_of(kType);
  const int64_t bytes = args.vectors.cols * size_of(kType), last = args.vectors.rows - 1;
  for (int64_t first = 0; first <= last; first += 4) {
    // Past the end, the last vector is read again.
    const char *vectors[4], *ahead[4];
    JAX_FP8_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int64_t row = lesser(first + j, last);
      vectors[j] = vector_at(args, stride, row);
      ahead[j] = vector_at(args, stride, row + kVectorsAhead);
    }
    F32 sums[kRows][4] = {};
    const float* few = args.few;
    const auto step = [&](const char* from, int j) __attribute__((always_inline)) {
      F32 w[2];
      Decode::group(from, w);
      JAX_FP8_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        F32& sum = sums[i / 2][j];
        sum = accumulate(w[i % 2], load(few + i / 2 * args.few_stride + i % 2 * kLanes), sum);
      }
    };
    int64_t at = 0;
    for (; at + kBytes <= bytes; at += kBytes, few += kGroup) {
      JAX_FP8_UNROLL
      for (int j = 0; j < 4; ++j) {
        for (int line = 0; line < kBytes; line += 64)
          __builtin_prefetch(ahead[j] + at + line, 0, 2);
        step(vectors[j] + at, j);
      }
    }
    if (at < bytes) {
      alignas(64) char tails[4][kBytes] = {};
      for (int j = 0; j < 4; ++j) __builtin_memcpy(tails[j], vectors[j] + at, bytes - at);
      JAX_FP8_UNROLL
      for (int j = 0; j < 4; ++j) step(tails[j], j);
    }
    JAX_FP8_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const F32 four = sum_lanes_of_four(sums[i]) * Decode::kFactor;
      store(args.out + i * args.out_stride + first,
            Vector<float, 4>{four[0], four[1], four[2], four[3]});
    }
  }
}

// kGroups groups of columns from `col` on. With kIsTail, one group that the vectors end within.
template <typename Decode, DType kType, int kRows, int kGroups, bool kIsTail>
JAX_FP8_INLINE void mix_columns(const FewArgs& args, int64_t col) {
  constexpr int64_t kBytes = kGroup * size_of(kType);
  const int64_t stride = args.vectors.stride * size_of(kType);
  [[maybe_unused]] alignas(64) char tail[kBytes] = {};
  F32 sums[kRows][2 * kGroups] = {};
  for (int64_t j = 0; j < args.vectors.rows; ++j) {
    const char* vector = vector_at(args, stride, j) + col * size_of(kType);
    const char* ahead = vector_at(args, stride, j + kVectorsAhead) + col * size_of(kType);
    for (int line = 0; line < kGroups * kBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    if (kIsTail) __builtin_memcpy(tail, vector, (args.vectors.cols - col) * size_of(kType));
    JAX_FP8_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      F32 w[2];
      Decode::group(kIsTail ? tail : vector + g * kBytes, w);
      JAX_FP8_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        F32& sum = sums[i / 2][2 * g + i % 2];
        sum = accumulate(w[i % 2], splat(args.few[i / 2 * args.few_stride + j]), sum);
      }
    }
  }
  JAX_FP8_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JAX_FP8_UNROLL
    for (int v = 0; v < 2 * kGroups; ++v) {
      store(args.out + i * args.out_stride + col + v * kLanes, sums[i][v] * Decode::kFactor);
    }
  }
}

template <typename Decode, DType kType, int kRows>
__attribute__((noinline)) void mix_rows(const FewArgs args) {
  // As many sums as three quarters of the registers hold.
  constexpr int kGroups = kRows * 4 <= kRegisters * 3 / 4 ? 2 : 1;
  int64_t col = 0;
  for (; col + kGroups * kGroup <= args.vectors.cols; col += kGroups * kGroup)
    mix_columns<Decode, kType, kRows, kGroups, false>(args, col);
  for (; col < args.vectors.cols; col += kGroup) {
    if (kGroups > 1 && col + kGroup <= args.vectors.cols) {
      mix_columns<Decode, kType, kRows, 1, false>(args, col);
    } else {
      mix_columns<Decode, kType, kRows, 1, true>(args, col);
    }
  }
}

// More rows than the registers hold take several passes. The later ones find the vectors in cache.
template <template <DType> class LevelDecoder, bool kDots>
void multiply_few(const FewArgs& given) {
  constexpr int kRowsAtOnce = kRegisters == 32 || !kDots ? 4 : 3;
  with_float_or(given.vectors.dtype, [&]<DType kType>() {
    using Decode = QuickDecoder<LevelDecoder<kType>>;
    for (FewArgs args = given; args.rows > 0; args.rows -= kRowsAtOnce) {
      with_count<kRowsAtOnce>(args.rows, [&]<int kRows>() {
        if constexpr (kDots) {
          dot_rows<Decode, kType, kRows>(args);
        } else {
          mix_rows<Decode, kType, kRows>(args);
        }
      });
      args.few += kRowsAtOnce * args.few_stride;
      args.out += kRowsAtOnce * args.out_stride;
    }
  });
}

}  // namespace
}  // namespace jax_fp8::cpu
