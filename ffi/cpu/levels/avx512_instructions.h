// The AVX-512 and AMX instructions that have no spelling in vector extensions.
// With JAX_FP8_MODEL, instruction_model.h gives the same functions in plain C++.
#pragma once

#define JAX_FP8_LANES 16
#define JAX_FP8_REGISTERS 32

#include "cpu/simd/vector.h"

#ifdef JAX_FP8_MODEL
#define JAX_FP8_KERNELS(level) level##ModelKernels
#include "cpu/levels/instruction_model.h"
#else
#define JAX_FP8_KERNELS(level) level##Kernels

namespace jax_fp8::cpu {
namespace {

// For HalfDecoder.
struct Avx512 {
  static JAX_FP8_INLINE void widen(U16 halves, F32& low, F32& high) {
    low = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
    // Through memory: extracting the upper half would take the same port as the conversions.
    __m256i stored[2];
    store(stored, halves);
    asm("vcvtph2ps %1, %0" : "=v"(high) : "m"(stored[1]));
  }
  static JAX_FP8_INLINE U16 load_extended(const char* codes) {
    return (U16)_mm512_cvtepi8_epi16(load<__m256i>(codes));
  }
  static JAX_FP8_INLINE U16 shift_even(U8 codes, int bits) {
    return (U16)_mm512_maddubs_epi16(_mm512_set1_epi16(1 << bits), (__m512i)codes);
  }
  static JAX_FP8_INLINE bool any(I8 mask) { return _mm512_movepi8_mask((__m512i)mask); }
};

// accumulate, with a word that the instruction broadcasts as it loads it.
JAX_FP8_INLINE F32 accumulate_word(const float& word, F32 b, F32 sums) {
  asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(b), "m"(word));
  return sums;
}

#ifdef __AVX512BF16__
JAX_FP8_INLINE U8 load_halves(const char* low, const char* high) {
  return (U8)_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(low)), load<__m256i>(high), 1);
}

// vpermt2b: byte (index & 127) of low followed by high.
JAX_FP8_INLINE U8 look_up(U8 low, U8 high, U8 index) {
  return (U8)_mm512_permutex2var_epi8((__m512i)low, (__m512i)index, (__m512i)high);
}

// As accumulate, with the dot product of each lane's two bf16.
JAX_FP8_INLINE F32 dot_pairs(F32 a, F32 b, F32 sums) {
#ifdef __clang__
  sums = _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
  pin(sums);
#else
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "vm"(b));
#endif
  return sums;
}

JAX_FP8_INLINE F32 dot_pairs_word(const float& word, F32 b, F32 sums) {
  asm volatile("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(b), "m"(word));
  return sums;
}

// AMX is inline assembly because GCC's intrinsics take only literal tile numbers, and do not tell
// the compiler that they touch memory.
JAX_FP8_INLINE void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}

JAX_FP8_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
JAX_FP8_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
JAX_FP8_INLINE void load_tile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// With the hint that these lines need not stay in L1.
template <int kTile>
JAX_FP8_INLINE void stream_tile(const float* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
JAX_FP8_INLINE void store_tile(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kLeft, int kRight>
JAX_FP8_INLINE void dot_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}
#endif

}  // namespace
}  // namespace jax_fp8::cpu
#endif
