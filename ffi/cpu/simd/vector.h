// Vectors of JAX_FP8_LANES 32-bit lanes, in the compiler's vector extension, for a CPU with
// JAX_FP8_REGISTERS of them. The headers in this folder are compiled once for each level, so
// everything in them has internal linkage.
#pragma once

#include <utility>

#include "cpu/kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(JAX_FP8_MODEL) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
// Builds for tests would spend minutes on unrolling and inlining.
#define JAX_FP8_UNROLL
#undef JAX_FP8_INLINE
#define JAX_FP8_INLINE inline
#else
#define JAX_FP8_UNROLL _Pragma("GCC unroll 32")
#endif

namespace jax_fp8::cpu {
namespace {

constexpr int kLanes = JAX_FP8_LANES;
constexpr int kGroup = 2 * kLanes;
constexpr int kRegisters = JAX_FP8_REGISTERS;

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <typename T, int kCount = kLanes * 4 / sizeof(T)>
using Vector = typename VectorOf<T, kCount>::Type;

using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using I16 = Vector<int16_t>;
using U16 = Vector<uint16_t>;
using I8 = Vector<int8_t>;
using U8 = Vector<uint8_t>;

// Unlike memcpy, this keeps the type, so GCC does not move floats with a byte instruction.
template <typename V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <typename V = F32>
JAX_FP8_INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <typename V>
JAX_FP8_INLINE void store(void* to, V v) {
  static_cast<Unaligned<V>*>(to)->value = v;
}

// No arithmetic: a pair of bf16 may look like a signalling NaN.
JAX_FP8_INLINE F32 splat(float x) {
  return [x]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return F32{((void)kLane, x)...};
  }(std::make_integer_sequence<int, kLanes>());
}

template <typename V>
JAX_FP8_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
JAX_FP8_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

constexpr int32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr int32_t kInfinityBits = 0x7F800000;

JAX_FP8_INLINE I32 magnitude_bits(F32 x) { return (I32)x & kMagnitudeMask; }
JAX_FP8_INLINE F32 magnitude(F32 x) { return (F32)magnitude_bits(x); }
JAX_FP8_INLINE F32 with_sign_of(F32 positive, F32 x) {
  return (F32)((I32)positive | ((I32)x & ~kMagnitudeMask));
}

// a * b + c, fused where the level can.
JAX_FP8_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#if JAX_FP8_LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif JAX_FP8_LANES == 8 && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif JAX_FP8_LANES == 4 && defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Keeps a running value in one register, in program order. Left alone, GCC reorders an unrolled
// loop until it spills.
template <typename V>
JAX_FP8_INLINE void pin([[maybe_unused]] V& v) {
#if JAX_FP8_LANES == 16 ? defined(__AVX512F__) : defined(__SSE2__)
  asm volatile("" : "+v"(v));
#elif JAX_FP8_LANES == 4 && defined(__aarch64__)
  asm volatile("" : "+w"(v));
#endif
}

// multiply_add for a running sum, pinned. GCC needs the instruction spelled out: it picks the forms
// that overwrite a factor, and moves the sum to another register around a separate pin.
JAX_FP8_INLINE F32 accumulate(F32 a, F32 b, F32 sum) {
#if !defined(__clang__) && (JAX_FP8_LANES == 16 ? defined(__AVX512F__) : defined(__FMA__))
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
#else
  sum = multiply_add(a, b, sum);
  pin(sum);
#endif
  return sum;
}

// The lines share one test, so they may run past the end of a row. A locality of 2 means L2.
template <int kLines = 1, int kLocality = 3>
JAX_FP8_INLINE void prefetch_lines(Lookahead& ahead) {
  if (ahead.rows <= 0) return;
  JAX_FP8_UNROLL
  for (int i = 0; i < kLines; ++i)
    __builtin_prefetch(ahead.row + ahead.position + 64 * i, 0, kLocality);
  ahead.position += 64 * kLines;
  if (ahead.position >= ahead.row_bytes) {
    ahead.position = 0;
    if (--ahead.rows) ahead.row += ahead.stride_bytes;
  }
}

// Lane i of the result is lane source(i) of a followed by b.
template <auto source, typename V>
JAX_FP8_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, source(kLane)...);
#else
    return __builtin_shuffle(a, b, decltype(a == b){source(kLane)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

template <int kOdd, typename V>
JAX_FP8_INLINE V every_other(V a, V b) {
  return shuffle<[](int j) { return 2 * j + kOdd; }>(a, b);
}

// Combines all lanes, always in the same order.
template <int kDistance = 0, typename V, typename Combine>
JAX_FP8_INLINE auto fold(V v, Combine combine) {
  constexpr int kStep = kDistance ? kDistance : sizeof(V) / sizeof(v[0]) / 2;
  v = combine(v, shuffle<[](int i) { return i ^ kStep; }>(v, v));
  if constexpr (kStep == 1) {
    return v[0];
  } else {
    return fold<kStep / 2>(v, combine);
  }
}

JAX_FP8_INLINE float sum_lanes(F32 v) {
  return fold(v, [](F32 a, F32 b) { return a + b; });
}

template <typename V>
JAX_FP8_INLINE auto max_lane(V v) {
  return fold(v, [](V a, V b) { return greater(a, b); });
}

// Calls body(pointer, offset) on each kBytes of a row. The last piece is copied and padded with
// zeros, so nothing past the row is read.
template <int kBytes, int kUnrolled = 1, typename Body>
JAX_FP8_INLINE void for_each_piece(const void* row, int64_t bytes, Body&& body) {
  const char* from = static_cast<const char*>(row);
  int64_t done = 0;
  for (; kUnrolled > 1 && done + kUnrolled * kBytes <= bytes; done += kUnrolled * kBytes) {
    JAX_FP8_UNROLL
    for (int i = 0; i < kUnrolled; ++i) body(from + done + i * kBytes, done + i * kBytes);
  }
  for (; done + kBytes <= bytes; done += kBytes) body(from + done, done);
  if (done < bytes) {
    alignas(64) char tail[kBytes] = {};
    __builtin_memcpy(tail, from + done, bytes - done);
    body(tail, done);
  }
}

// Calls body.operator()<count>() for a count from 1 to kMax.
template <int kMax, typename Body>
JAX_FP8_INLINE void with_count(int64_t count, Body&& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_count<kMax - 1>(count, body);
  }
  body.template operator()<kMax>();
}

}  // namespace
}  // namespace jax_fp8::cpu
