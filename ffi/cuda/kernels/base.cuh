// Names that every kernel uses. NVRTC has no standard library.
//
// An array of structs must have one dimension. Of one with two, NVRTC 13.0 and 13.5 construct only
// the first row, and say nothing.
#pragma once

#include "arguments.h"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// `resident` blocks must fit on an SM. Left to choose that number, ptxas spills to raise it.
#define KERNEL(name, threads, resident)                           \
  extern "C" __global__ void __launch_bounds__(threads, resident) \
      name(const __grid_constant__ Arguments args)

using jax_fp8::cuda::Arguments;
using jax_fp8::cuda::OperandPointers;
using jax_fp8::cuda::TensorMap;

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Type { e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, bf16, f16, f32, e8m0, boolean };

template <typename T>
DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
DEVICE constexpr T greater(T a, T b) {
  return b > a ? b : a;
}
template <typename T>
DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
