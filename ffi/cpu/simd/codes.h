// Exact conversions between f32 lanes and codes held in integer lanes. No step depends on
// subnormal f32 arithmetic, which is slow on many CPUs.
#pragma once

#include "cpu/simd/vector.h"

namespace jax_fp8::cpu {
namespace {

template <DType kType>
JAX_FP8_INLINE U32 load_codes(const void* from) {
  if constexpr (size_of(kType) == 4) {
    return load<U32>(from);
  } else if constexpr (size_of(kType) == 2) {
#if JAX_FP8_LANES == 16 && defined(__AVX512F__)
    return (U32)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif JAX_FP8_LANES == 8 && defined(__AVX2__)
    return (U32)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
    return __builtin_convertvector(load<Vector<uint16_t, kLanes> >(from), U32);
#endif
  } else {
#if JAX_FP8_LANES == 16 && defined(__AVX512F__)
    return (U32)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif JAX_FP8_LANES == 8 && defined(__AVX2__)
    return (U32)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
#elif JAX_FP8_LANES == 4 && defined(__SSE2__)
    const __m128i bytes = _mm_cvtsi32_si128(load<int32_t>(from));
    return (U32)_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, __m128i{}), __m128i{});
#else
    return __builtin_convertvector(load<Vector<uint8_t, kLanes> >(from), U32);
#endif
  }
}

template <DType kType>
JAX_FP8_INLINE F32 decode_codes(U32 code) {
  if constexpr (kType == DType::kF32) {
    return (F32)code;
  } else if constexpr (kType == DType::kBF16) {
    return (F32)(code << 16);
  } else if constexpr (kType == DType::kBool) {
    return code != 0 ? splat(1) : F32{};
  } else if constexpr (kType == DType::kE8M0) {
    return (F32)(code << 23 | ((U32)((code == 0) | (code == 255)) & 1 << 22));
  } else {
    constexpr Format f = format_of(kType);
    constexpr int kBits = 8 * size_of(kType);
    const I32 size = (I32)code & ((1 << (kBits - 1)) - 1);
    // Read as if every code were normal. A subnormal then comes out as (x + smallest normal) / 2,
    // and only there is the correction the lesser of the two.
    const F32 normal = (F32)((size << (23 - f.mantissa_bits)) + ((127 - f.bias) << 23));
    I32 bits =
        (I32)lesser(normal, multiply_add(normal, splat(2), splat(-power_of_two(1 - f.bias))));
    if constexpr (f.fnuz) {
      bits |= code == 0x80;
    } else if constexpr (f.has_infinity) {
      bits |= (size > f.largest_code) & kInfinityBits;
    } else {
      bits |= size > f.largest_code;
    }
    return with_sign_of((F32)bits, (F32)(code << (32 - kBits)));
  }
}

template <DType kType>
JAX_FP8_INLINE F32 load_values(const void* from) {
  return decode_codes<kType>(load_codes<kType>(from));
}

// The code nearest to a magnitude below 2^100, ties to even. It may be past the largest code.
template <DType kType>
JAX_FP8_INLINE I32 round_magnitude(F32 size) {
  constexpr Format f = format_of(kType);
  constexpr int kDropped = 23 - f.mantissa_bits;
  // Adding a power of two whose last place is the format's does the rounding, and leaves the
  // significand in the low bits.
  const I32 binade = (I32)greater(size, splat(power_of_two(1 - f.bias))) & kInfinityBits;
  const I32 sum = (I32)(size + (F32)(binade + (kDropped << 23)));
  return (sum & 0xFFFF) + (binade >> kDropped) - ((128 - f.bias) << f.mantissa_bits);
}

// A plain cast, as JAX and ml_dtypes make it.
template <DType kType>
JAX_FP8_INLINE U32 encode_values(F32 x) {
  if constexpr (kType == DType::kF32) {
    return (U32)x;
  } else if constexpr (kType == DType::kBool) {
    return (U32)(x != 0) & 1;
  } else if constexpr (kType == DType::kE8M0) {
    return (U32)x >> 23 & 0xFF;  // Only for values that it holds exactly.
  } else if constexpr (kType == DType::kBF16) {
    const U32 bits = (U32)x;
    return (x != x ? bits | 1 << 22 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  } else {
    constexpr Format f = format_of(kType);
    constexpr int kBits = 8 * size_of(kType);
    const F32 size = lesser(magnitude(x), splat(2 * f.largest));
    I32 code = lesser(round_magnitude<kType>(size), I32{} + (f.largest_code + 1));
    if constexpr (f.has_infinity) code = x != x ? I32{} + f.nan_code : code;
    I32 sign = (I32)((U32)x >> 31 << (kBits - 1));
    if constexpr (f.fnuz) sign &= code != 0;
    return (U32)(code | sign);
  }
}

// Stores the low bytes of each lane.
template <DType kType>
JAX_FP8_INLINE void store_codes(void* to, U32 code) {
  if constexpr (size_of(kType) == 4) {
    store(to, code);
  } else {
#if JAX_FP8_LANES == 8 && defined(__AVX2__)
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)code),
                                            _mm256_extracti128_si256((__m256i)code, 1));
    if constexpr (size_of(kType) == 2) return store(to, halves);
    _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
#else
    using Code = std::conditional_t<size_of(kType) == 2, uint16_t, uint8_t>;
    store(to, __builtin_convertvector(code, Vector<Code, kLanes>));
#endif
  }
}

// Walks a row's scales beside its elements.
class ScaleCursor {
 public:
  JAX_FP8_INLINE ScaleCursor(const float* scales, int64_t run, int64_t start = 0)
      : scale_(scales + start / run), run_(run), left_(run - start % run) {}

  // The scale of the next `count` elements, which lie within one run.
  JAX_FP8_INLINE float next(int64_t count) {
    if (left_ == 0) {
      left_ = run_;
      ++scale_;
    }
    left_ -= count;
    return *scale_;
  }

 private:
  const float* scale_;
  int64_t run_, left_;
};

// Each of kCount scales in its share of the lanes.
template <int kCount>
JAX_FP8_INLINE F32 spread_scales(const float* scales) {
  if constexpr (kCount == 1) {
    return splat(scales[0]);
  } else if constexpr (kCount == 2) {
    return shuffle<[](int i) { return i < kLanes / 2 ? i : kLanes + i; }>(splat(scales[0]),
                                                                          splat(scales[1]));
  } else {
    F32 values = {};
    __builtin_memcpy(&values, scales, kCount * sizeof(float));
    return shuffle<[](int i) { return i * kCount / kLanes; }>(values, values);
  }
}

// Elements that a stream kernel decodes at once.
constexpr int kChunk = 2 * kGroup;

// Notes whether any code that it has seen is NaN or infinite, at two instructions a vector.
template <typename Instructions, DType kType>
class NonFiniteWitness {
 public:
  JAX_FP8_INLINE void see(U8 codes) {
    greatest_ = greater(greatest_, format_of(kType).fnuz ? codes ^ 0x7F : codes | 0x80);
    pin(greatest_);
  }
  JAX_FP8_INLINE bool met_non_finite() const {
    return Instructions::any((I8)(greatest_ > kGreatestFinite));
  }

 private:
  static constexpr uint8_t kGreatestFinite =
      format_of(kType).fnuz ? 0xFE : format_of(kType).largest_code | 0x80;
  U8 greatest_ = {};
};

// How a level decodes. A level derives from this, and replaces what it can do faster.
template <DType kType>
struct Decoder {
  // A group of elements, exactly and in order.
  static JAX_FP8_INLINE void group(const char* from, F32 (&out)[2]) {
    out[0] = load_values<kType>(from);
    out[1] = load_values<kType>(from + kLanes * size_of(kType));
  }

  // Two groups in split_pairs order, divided by kChunkFactor. NaN and infinities may read as
  // numbers if met_non_finite() says so afterwards.
  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[4]) {
    JAX_FP8_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (kType == DType::kBF16) {
        const U32 pairs = load<U32>(from + half * sizeof(U32));
        out[2 * half] = (F32)(pairs << 16);
        out[2 * half + 1] = (F32)(pairs & 0xFFFF0000);
      } else {
        const U32 pairs = load_codes<DType::kBF16>(from + half * kGroup);
        out[2 * half] = decode_codes<kType>(pairs & 0xFF);
        out[2 * half + 1] = decode_codes<kType>(pairs >> 8);
      }
    }
  }
  static constexpr float kChunkFactor = 1;
  JAX_FP8_INLINE bool met_non_finite() const { return false; }
};

}  // namespace
}  // namespace jax_fp8::cpu
