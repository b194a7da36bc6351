// NEON, which every 64-bit Arm CPU has.
#define JAX_FP8_LANES 4
#define JAX_FP8_REGISTERS 32

#include "cpu/simd/half_decoder.h"
#include "cpu/simd/level.h"

namespace jax_fp8::cpu {
namespace {

struct Neon {
  static JAX_FP8_INLINE void widen(U16 halves, F32& low, F32& high) {
    low = vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
    high = vcvt_high_f32_f16((float16x8_t)halves);
  }
  static JAX_FP8_INLINE U16 load_extended(const char* codes) {
    return (U16)vmovl_s8(load<int8x8_t>(codes));
  }
  static JAX_FP8_INLINE U16 shift_even(U8 codes, int bits) {
    return (U16)((I16)((U16)codes << 8) >> (8 - bits));
  }
  static JAX_FP8_INLINE bool any(I8 mask) { return vmaxvq_u8((uint8x16_t)mask); }
};

template <DType kType>
using NeonDecoder = HalfDecoder<Neon, kType>;

// A broadcast would take a vector pipe from the multiplies, but a multiply can pick a lane. So one
// load brings two words of a strip's row. 24 sums, four panel vectors and that take 29 registers.
struct LaneStep {
  template <int kWords, int kRows, int kVectors>
  static JAX_FP8_INLINE void run(const float* strip, const float* panel,
                                 F32 (&sums)[kRows][kVectors]) {
    JAX_FP8_UNROLL
    for (int k = 0; k + 2 <= kWords; k += 2) {
      F32 first[kVectors], second[kVectors];
      JAX_FP8_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        first[v] = load(panel + k * kGroup + v * kLanes);
        second[v] = load(panel + (k + 1) * kGroup + v * kLanes);
      }
      JAX_FP8_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const float32x2_t words = vld1_f32(strip + i * kStripStride + k);
        JAX_FP8_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = vfmaq_lane_f32(sums[i][v], first[v], words, 0);
          sums[i][v] = vfmaq_lane_f32(sums[i][v], second[v], words, 1);
          pin(sums[i][v]);
        }
      }
    }
    if constexpr (kWords % 2) {
      BroadcastStep<accumulate>::run<1>(strip + kWords - 1, panel + (kWords - 1) * kGroup, sums);
    }
  }
};

}  // namespace

extern constinit const Kernels kNeonKernels = shared_kernels<NeonDecoder, LaneStep>();

}  // namespace jax_fp8::cpu
