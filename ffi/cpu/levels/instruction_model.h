// A software model of avx512_instructions.h, so that tests can run the AVX-512 and AMX levels'
// logic on any machine. It flushes subnormals and faults as the hardware does.
#pragma once

#include "cpu/levels/model_faults.h"
#include "cpu/simd/codes.h"

namespace jax_fp8::cpu {
namespace {

// Out of line, which keeps the model's build short.
struct Avx512 {
  static __attribute__((noinline)) void widen(const U16& halves, F32& low, F32& high) {
    U16 read = halves;
    if (model_fault == ModelFault::kHalfSubnormals) read = (read & 0x7C00) == 0 ? U16{} : read;
    low = load_values<DType::kF16>(&read);
    high = load_values<DType::kF16>(reinterpret_cast<const char*>(&read) + 2 * kLanes);
  }
  static __attribute__((noinline)) U16 load_extended(const char* codes) {
    const U16 extended = (U16) __builtin_convertvector(load<Vector<int8_t, kGroup>>(codes), I16);
    return model_fault == ModelFault::kSignExtension ? extended & 0xFF : extended;
  }
  static __attribute__((noinline)) U16 shift_even(const U8& codes, int bits) {
    return (U16)((I16)((U16)codes << 8) >> (8 - bits));
  }
  static __attribute__((noinline)) bool any(const I8& mask) {
    const int lanes = model_fault == ModelFault::kNanMask ? 32 : 64;
    for (int i = 0; i < lanes; ++i) {
      if (mask[i]) return true;
    }
    return false;
  }
};

[[maybe_unused]] F32 accumulate_word(const float& word, F32 b, F32 sums) {
  return accumulate(splat(word), b, sums);
}

[[maybe_unused]] U8 load_halves(const char* low, const char* high) {
  char both[64];
  __builtin_memcpy(both, low, 32);
  __builtin_memcpy(both + 32, high, 32);
  return load<U8>(both);
}

[[maybe_unused]] U8 look_up(U8 low, U8 high, U8 index) {
  U8 out;
  for (int i = 0; i < 64; ++i) {
    const int entry = index[i] & 63;
    out[i] = index[i] & 64 ? high[entry] : low[entry];
    if (model_fault == ModelFault::kTableEntry && (index[i] & 127) == 0x5B) out[i] ^= 0x10;
  }
  return out;
}

JAX_FP8_INLINE float flushed(uint32_t bits) {
  return float_from_bits(bits & kInfinityBits ? bits : bits & ~kMagnitudeMask);
}

F32 add_pairs(F32 a, F32 b, F32 sums) {
  for (int i = 0; i < kLanes; ++i) {
    for (int shift : {0, 16}) {
      const float x = flushed(((U32)a)[i] << shift & 0xFFFF0000);
      const float y = flushed(((U32)b)[i] << shift & 0xFFFF0000);
      sums[i] = flushed(bits_of(flushed(bits_of(sums[i])) + double{x} * y));
    }
  }
  return sums;
}

[[maybe_unused]] F32 dot_pairs(F32 a, F32 b, F32 sums) {
  if (model_fault == ModelFault::kPairOrder) b = (F32)((U32)b << 16 | (U32)b >> 16);
  return add_pairs(a, b, sums);
}

[[maybe_unused]] F32 dot_pairs_word(const float& word, F32 b, F32 sums) {
  return dot_pairs(splat(word), b, sums);
}

struct TileRegisters {
  bool configured = false;
  F32 rows[8][16];
};
thread_local TileRegisters tile_registers;

F32* tile(int number) {
  if (!tile_registers.configured) __builtin_trap();
  return tile_registers.rows[number];
}

// Models only palette 1 with eight full tiles.
[[maybe_unused]] void configure_tiles(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  for (int i = 0; i < 64; ++i) {
    const bool width = i >= 16 && i < 32 && i % 2 == 0, height = i >= 48 && i < 56;
    if (bytes[i] != (i == 0 ? 1 : width ? 64 : height ? 16 : 0)) __builtin_trap();
  }
  tile_registers = {true, {}};
}

[[maybe_unused]] void release_tiles() { tile_registers.configured = false; }

template <int kTile>
void zero_tile() {
  if (model_fault == ModelFault::kStaleTile && kTile == 3) return;
  for (int row = 0; row < 16; ++row) tile(kTile)[row] = F32{};
}

template <int kTile>
void load_tile(const float* from, int64_t stride) {
  const int rows = model_fault == ModelFault::kTileLoad && kTile < 4 ? 15 : 16;
  for (int row = 0; row < rows; ++row) tile(kTile)[row] = load(from + row * stride);
}

template <int kTile>
void stream_tile(const float* from, int64_t stride) {
  load_tile<kTile>(from, stride);
}

template <int kTile>
void store_tile(float* to, int64_t stride) {
  for (int row = 0; row < 16; ++row) store(to + row * stride, tile(kTile)[row]);
}

template <int kSums, int kLeft, int kRight>
void dot_tiles() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  F32 *sums = tile(kSums), *left = tile(kLeft), *right = tile(kRight);
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      sums[row] = add_pairs((F32)(((U32)left[row])[k] + U32{}), right[k], sums[row]);
    }
  }
}

}  // namespace
}  // namespace jax_fp8::cpu
