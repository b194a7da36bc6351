// Makes the pairs of bf16 that vdpbf16ps and AMX multiply. Two byte tables turn any FP8 code into
// bf16 exactly; shifting would not, because the bf16 instructions flush subnormals.
#pragma once

#include "cpu/levels/avx512_instructions.h"
#include "cpu/simd/codes.h"

namespace jax_fp8::cpu {
namespace {

// The two bytes of the bf16 of each positive code.
struct Bf16Table {
  alignas(64) uint8_t low[128], high[128];
};

template <DType kType>
constexpr Bf16Table kTable = [] {
  Bf16Table table{};
  for (int code = 0; code < 128; ++code) {
    table.low[code] = bits_of(decode(kType, code)) >> 16;
    table.high[code] = bits_of(decode(kType, code)) >> 24;
  }
  return table;
}();

// 64 codes to bf16. Interleaving works within 16 bytes, so out[0] gets the first eight of each
// sixteen codes, and out[1] the others.
template <DType kType>
JAX_FP8_INLINE void to_bf16(U8 codes, U32 (&out)[2]) {
  const Bf16Table& table = kTable<kType>;
  U8 low = look_up(load<U8>(table.low), load<U8>(table.low + 64), codes);
  U8 high = look_up(load<U8>(table.high), load<U8>(table.high + 64), codes) | (codes & 0x80);
  if constexpr (format_of(kType).fnuz) {
    const U8 nan = (U8)(codes == 0x80);
    low |= nan;
    high |= nan;
  }
  out[0] = (U32)shuffle<[](int i) { return i % 2 * 64 + i / 16 * 16 + i % 16 / 2; }>(low, high);
  out[1] = (U32)shuffle<[](int i) { return i % 2 * 64 + i / 16 * 16 + i % 16 / 2 + 8; }>(low, high);
}

// A chunk of each of two rows, as words that pair the rows. The columns are in PairedOrder.
template <DType kType>
JAX_FP8_INLINE void pair_two_rows(const char* first, const char* second, F32 (&out)[4]) {
  const U8 a = load<U8>(first), b = load<U8>(second);
  U32 low[2], high[2];
  to_bf16<kType>(shuffle<[](int i) { return i % 2 * 64 + i / 16 * 16 + i % 16 / 2; }>(a, b), low);
  to_bf16<kType>(shuffle<[](int i) { return i % 2 * 64 + i / 16 * 16 + i % 16 / 2 + 8; }>(a, b),
                 high);
  out[0] = (F32)low[0], out[1] = (F32)low[1], out[2] = (F32)high[0], out[3] = (F32)high[1];
}

// Vector v has the v-th four of each sixteen columns. That is a transpose, and so its own inverse.
struct PairedOrder {
  static JAX_FP8_INLINE void to_columns(F32 (&v)[4]) {
    swap<4>(v[0], v[1]), swap<4>(v[2], v[3]);
    swap<8>(v[0], v[2]), swap<8>(v[1], v[3]);
  }
  static JAX_FP8_INLINE void from_columns(F32 (&v)[4]) { to_columns(v); }

 private:
  template <int kSide>
  static JAX_FP8_INLINE void swap(F32& a, F32& b) {
    const F32 first = shuffle<[](int j) { return j & kSide ? kLanes + j - kSide : j; }>(a, b);
    b = shuffle<[](int j) { return j & kSide ? kLanes + j : j + kSide; }>(a, b);
    a = first;
  }
};

// The top halves of a chunk of values, in to_bf16's order.
JAX_FP8_INLINE void pair_chunk(const F32 (&values)[4], U32 (&out)[2]) {
  const U32 a = (U32)every_other<1>((U16)values[0], (U16)values[1]);
  const U32 b = (U32)every_other<1>((U16)values[2], (U16)values[3]);
  out[0] = shuffle<[](int j) { return j / 4 * 8 + j % 4; }>(a, b);
  out[1] = shuffle<[](int j) { return j / 4 * 8 + j % 4 + 4; }>(a, b);
}

// Exact for powers of two, down to where the bf16 instructions read zero anyway.
JAX_FP8_INLINE U32 scale_pairs(U32 pairs, F32 scales) {
  constexpr uint32_t kTop = 0xFFFF0000;
  return (U32)((F32)(pairs << 16) * scales) >> 16 | ((U32)((F32)(pairs & kTop) * scales) & kTop);
}

// Truncating takes 8 significant bits at a time, and cannot overflow.
JAX_FP8_INLINE U32 bf16_term(F32 x, int term) {
  constexpr uint32_t kTop = 0xFFFF0000;
  if (term == 0) return (x != x ? (U32)splat(kNaN) : (U32)x) & kTop;
  x = magnitude(x) < kInfinity ? x : F32{};
  for (; term > 0; --term) x -= (F32)((U32)x & kTop);
  return (U32)x & kTop;
}

}  // namespace
}  // namespace jax_fp8::cpu
