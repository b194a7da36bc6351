// Moves windows of operands into the layouts that the multiplying loops read.
#pragma once

#include "cpu/simd/codes.h"
#include "cpu/simd/squares.h"

namespace jax_fp8::cpu {
namespace {

template <template <DType> class LevelDecoder>
void widen(const Window& window, const Words& words) {
  with_float_or<DType::kE8M0, DType::kBool>(window.dtype, [&]<DType kType>() {
    // Copies, because the stores below could alias the originals.
    const Window from = window;
    const Words to = words;
    for (int64_t row = 0; row < from.rows; ++row) {
      float* out = to.data + row * to.row_stride;
      for_each_piece<kGroup * size_of(kType), is_weight_format(kType) ? 4 : 1>(
          advance(from.data, kType, row * from.stride), from.cols * size_of(kType),
          [&](const char* piece, int64_t) __attribute__((always_inline)) {
            F32 values[2];
            LevelDecoder<kType>::group(piece, values);
            store(out, values[0]);
            store(out + kLanes, values[1]);
            out += to.group_stride;
          });
    }
  });
}

template <template <DType> class LevelDecoder>
void widen_scaled(const Window& window, const RunScales& scales, const Words& words) {
  with_fp8_or(window.dtype, [&]<DType kType>() {
    const Window from = window;
    const Words to = words;
    for (int64_t row = 0; row < from.rows; ++row) {
      float* out = to.data + row * to.row_stride;
      ScaleCursor scale(scales.data + row * scales.stride, scales.run);
      for_each_piece<kGroup>(advance(from.data, kType, row * from.stride), from.cols,
                             [&](const char* piece, int64_t) __attribute__((always_inline)) {
                               F32 values[2];
                               LevelDecoder<kType>::group(piece, values);
                               const float factor = scale.next(kGroup);
                               store(out, values[0] * factor);
                               store(out + kLanes, values[1] * factor);
                               out += to.group_stride;
                             });
    }
  });
}

void transpose(const Window& window, const Words& words) {
  const Window from = window;
  const Words to = words;
  // A whole group at a time, so that a panel is written in address order.
  for (int64_t first = 0; first < from.rows; first += kGroup) {
    for (int64_t col = 0; col < from.cols; col += kLanes) {
      for (int64_t row = first; row < lesser(first + kGroup, from.rows); row += kLanes) {
        const float* in = static_cast<const float*>(from.data) + row * from.stride + col;
        float* out = to.data + first / kGroup * to.group_stride + col * to.row_stride + row - first;
        F32 square[kLanes];
        JAX_FP8_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(in + i * from.stride);
        transpose_square(square);
        JAX_FP8_UNROLL
        for (int i = 0; i < kLanes; ++i) store(out + i * to.row_stride, square[i]);
      }
    }
  }
}

void transpose_bytes(const Window& window, uint8_t* to, int64_t to_stride) {
  using Bytes = Vector<uint8_t, 16>;
  const Window from = window;
  const auto* in = static_cast<const uint8_t*>(from.data);
  const int64_t rows = from.rows / 16 * 16, cols = from.cols / 16 * 16;
  // Blocks of 64 x 64 use whole cache lines on both sides.
  for (int64_t first_col = 0; first_col < cols; first_col += 64) {
    for (int64_t row = 0; row < rows; row += 16) {
      for (int64_t col = first_col; col < lesser(first_col + 64, cols); col += 16) {
        Bytes v[16], next[16];
        JAX_FP8_UNROLL
        for (int i = 0; i < 16; ++i) v[i] = load<Bytes>(in + (row + i) * from.stride + col);
        // Four perfect shuffles transpose a square of 16.
        JAX_FP8_UNROLL
        for (int pass = 0; pass < 4; ++pass) {
          JAX_FP8_UNROLL
          for (int i = 0; i < 8; ++i) {
            next[2 * i] = shuffle<[](int j) { return j % 2 * 16 + j / 2; }>(v[i], v[i + 8]);
            next[2 * i + 1] = shuffle<[](int j) { return j % 2 * 16 + j / 2 + 8; }>(v[i], v[i + 8]);
          }
          JAX_FP8_UNROLL
          for (int i = 0; i < 16; ++i) v[i] = next[i];
        }
        JAX_FP8_UNROLL
        for (int i = 0; i < 16; ++i) store(to + (col + i) * to_stride + row, v[i]);
      }
    }
  }
  for (int64_t row = 0; row < from.rows; ++row) {
    for (int64_t col = row < rows ? cols : 0; col < from.cols; ++col) {
      to[col * to_stride + row] = in[row * from.stride + col];
    }
  }
}

// Within each group, moves the even elements before the odd ones.
void split_pairs(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kGroup) {
    const F32 a = load(values + i), b = load(values + i + kLanes);
    store(values + i, every_other<0>(a, b));
    store(values + i + kLanes, every_other<1>(a, b));
  }
}

}  // namespace
}  // namespace jax_fp8::cpu
