// Quantization's inner loops.
#pragma once

#include "cpu/simd/codes.h"

namespace jax_fp8::cpu {
namespace {

void make_scales(float* values, int64_t count, float inverse_largest, DType scale_dtype) {
  const uint32_t dropped = scale_dtype == DType::kBF16   ? 0xFFFF
                           : scale_dtype == DType::kE8M0 ? 0x7FFFFF
                                                         : 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 largest = load(values + i);
    F32 scale = greater(largest * inverse_largest, splat(0x1p-126f));
    // Round up, so that the largest element still fits.
    if (scale_dtype == DType::kF16) {
      scale = lesser(scale, splat(format_of(DType::kF16).largest));
      const U32 nearest = (U32)round_magnitude<DType::kF16>(scale);
      scale =
          decode_codes<DType::kF16>(nearest - (U32)(decode_codes<DType::kF16>(nearest) < scale));
    }
    scale = (F32)(((U32)scale + dropped) & ~dropped);
    store(values + i, largest < kInfinity ? scale : splat(kNaN));
  }
}

template <DType kType>
JAX_FP8_INLINE U32 saturating_codes(F32 x, F32 factor, F32 largest_input) {
  constexpr Format f = format_of(kType);
  const F32 scaled = x * factor;
  const I32 size = round_magnitude<kType>(lesser(magnitude(scaled), splat(f.largest)));
  I32 sign = (I32)((U32)scaled >> 24) & 0x80;
  if constexpr (f.fnuz) sign &= size != 0;
  const I32 valid = (scaled == scaled) & (magnitude(x) <= largest_input);
  return (U32)(valid < 0 ? size | sign : I32{} + f.nan_code);
}

constexpr int kPieceVectors = kEncodePiece / kLanes;

JAX_FP8_INLINE void store_piece(uint8_t* to, const U32 (&codes)[kPieceVectors]) {
#if JAX_FP8_LANES == 8 && defined(__AVX2__)
  const auto pack = [&](int i) {
    return _mm256_packus_epi32((__m256i)codes[i], (__m256i)codes[i + 1]);
  };
  const U32 fours = (U32)_mm256_packus_epi16(pack(0), pack(2));
  store(to, shuffle<[](int i) { return i % 2 * 4 + i / 2; }>(fours, fours));
#else
  JAX_FP8_UNROLL
  for (int v = 0; v < kPieceVectors; ++v) store_codes<DType::kE5M2>(to + v * kLanes, codes[v]);
#endif
}

template <DType kFrom, DType kTo>
void encode_row(const EncodeArgs& args) {
  constexpr int64_t kSize = size_of(kFrom);
  const F32 largest_input = splat(args.clips ? kInfinity : 0x1.fffffep127f);
  const bool each_has_factor = args.run == 1;
  const int64_t count = args.count, run = each_has_factor ? count : args.run;
  const char* from = static_cast<const char*>(args.from);
  uint8_t* to = args.to;
  const float* factors = args.factors;
  for (int64_t start = 0; start < count; start += run, ++factors) {
    const int64_t end = lesser(start + run, count);
    const F32 shared = splat(*factors);
    for (int64_t i = start; i < end; i += kEncodePiece) {
      const char* in = from + i * kSize;
      const bool partial = end - i < kEncodePiece;
      alignas(64) char tail[kEncodePiece * kSize];
      if (partial) [[unlikely]] {
        __builtin_memset(tail, 0, sizeof tail);
        in = static_cast<char*>(__builtin_memcpy(tail, in, (end - i) * kSize));
      }
      U32 codes[kPieceVectors];
      JAX_FP8_UNROLL
      for (int v = 0; v < kPieceVectors; ++v) {
        const F32 factor = each_has_factor ? load(factors + i + v * kLanes) : shared;
        codes[v] = saturating_codes<kTo>(load_values<kFrom>(in + v * kLanes * kSize), factor,
                                         largest_input);
      }
      store_piece(partial ? reinterpret_cast<uint8_t*>(tail) : to + i, codes);
      if (partial) [[unlikely]]
        __builtin_memcpy(to + i, tail, end - i);
    }
  }
}

void encode(const EncodeArgs& args) {
  with_dtype<is_wide>(args.from_dtype, [&]<DType kFrom>() {
    with_fp8_or(args.to_dtype, [&]<DType kTo>() { encode_row<kFrom, kTo>(args); });
  });
}

}  // namespace
}  // namespace jax_fp8::cpu
