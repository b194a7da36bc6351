// The decoder for CPUs that widen f16 in hardware. An FP8 code shifted into an f16 is exact up to
// a power of two, subnormals included. A level supplies the instructions:
//   widen(U16 halves, F32& low, F32& high)
//   U16 load_extended(const char* codes): a group of codes, each sign-extended to 16 bits
//   U16 shift_even(U8 codes, int bits): the even codes, sign-extended and shifted left by up to 7
//   bool any(I8 mask)
#pragma once

#include "cpu/simd/codes.h"

namespace jax_fp8::cpu {
namespace {

// e5m2fnuz keeps the generic decoder: its top binade lies on f16's infinities.
template <typename Instructions, DType kType>
struct HalfDecoder : Decoder<kType> {};

template <typename Instructions>
struct HalfDecoder<Instructions, DType::kF16> {
  static JAX_FP8_INLINE void group(const char* from, F32 (&out)[2]) {
    Instructions::widen(load<U16>(from), out[0], out[1]);
  }
};

// e5m2 is the top byte of an f16.
template <typename Instructions>
struct HalfDecoder<Instructions, DType::kE5M2> : Decoder<DType::kE5M2> {
  static JAX_FP8_INLINE void group(const char* from, F32 (&out)[2]) {
    Instructions::widen(Instructions::load_extended(from) << 8, out[0], out[1]);
  }
  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[4]) {
    const U16 pairs = load<U16>(from);
    Instructions::widen(pairs << 8, out[0], out[2]);
    Instructions::widen(pairs & 0xFF00, out[1], out[3]);
  }
};

template <typename Instructions, DType kType>
  requires(is_fp8(kType) && format_of(kType).mantissa_bits > 2)
struct HalfDecoder<Instructions, kType> : NonFiniteWitness<Instructions, kType> {
  static constexpr Format kFormat = format_of(kType);
  static constexpr float kChunkFactor = power_of_two(15 - kFormat.bias);
  static constexpr int kShift = 10 - kFormat.mantissa_bits;
  // A code that is sign-extended and shifted has stray copies of its sign, in the exponent.
  static constexpr uint16_t kKeep = 0x8000 | 0x7F << kShift,
                            kStraySigns = 0x8000 - (0x80 << kShift);
  // Adding this carries into those bits only from a code that is not finite. Set, they make it the
  // same in f16.
  static constexpr uint16_t kToCarry = (0x7F - kFormat.largest_code) << kShift;

  // Divided by kChunkFactor.
  static JAX_FP8_INLINE void unscaled_group(const char* from, F32 (&out)[2]) {
    U16 halves = Instructions::load_extended(from) << kShift;
    if constexpr (kFormat.fnuz) {
      halves &= kKeep;
      halves |= (U16)(halves == 0x8000);
    } else {
      // The carry must pass through every stray bit, and a lone one flips whatever it is.
      if constexpr (kShift < 7) halves |= kStraySigns;
      halves ^= (halves + kToCarry) & kStraySigns;
    }
    Instructions::widen(halves, out[0], out[1]);
  }

  static JAX_FP8_INLINE void group(const char* from, F32 (&out)[2]) {
    unscaled_group(from, out);
    out[0] *= kChunkFactor;
    out[1] *= kChunkFactor;
  }

  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[4]) {
    const U8 codes = load<U8>(from);
    this->see(codes);
    const U16 even = Instructions::shift_even(codes, kShift);
    const U16 odd = (U16)((I16)codes >> (8 - kShift));
    Instructions::widen(even & kKeep, out[0], out[2]);
    Instructions::widen(odd & kKeep, out[1], out[3]);
  }
};

}  // namespace
}  // namespace jax_fp8::cpu
