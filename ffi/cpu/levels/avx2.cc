// AVX2 with FMA and F16C.
#define JAX_FP8_LANES 8
#define JAX_FP8_REGISTERS 16

#include "cpu/simd/half_decoder.h"
#include "cpu/simd/level.h"

namespace jax_fp8::cpu {
namespace {

struct Avx2 {
  static JAX_FP8_INLINE void widen(U16 halves, F32& low, F32& high) {
    low = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    // Through memory: extracting the upper half would take the same port as the conversions.
    __m128i stored[2];
    store(stored, halves);
    asm("vcvtph2ps %1, %0" : "=x"(high) : "m"(stored[1]));
  }
  static JAX_FP8_INLINE U16 load_extended(const char* codes) {
    return (U16)_mm256_cvtepi8_epi16(load<__m128i>(codes));
  }
  static JAX_FP8_INLINE U16 shift_even(U8 codes) {
    return (U16)_mm256_maddubs_epi16(_mm256_set1_epi16(0x0080), (__m256i)codes);
  }
  static JAX_FP8_INLINE bool any(I8 mask) { return _mm256_movemask_epi8((__m256i)mask); }
};

template <DType kType>
using Avx2Decoder = HalfDecoder<Avx2, kType>;

// Converting from f16 bounds the stream kernel, and a shift is faster. A code shifted into an f32
// is exactly 2^-120 of its value, and subnormal if the code is. The rows make up for most of that.
class SubnormalDecoder {
 public:
  static constexpr float kRowFactor = 0x1p112f, kChunkFactor = 0x1p120f / kRowFactor;
  static_assert(kSubnormalStreamLimit / 2 * kRowFactor == 0x1p127f);

  // Vector v gets byte v of each four.
  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[4]) {
    constexpr uint32_t kSignAndMagnitude = 0x87F00000;
    const U8 codes = load<U8>(from);
    witness_ = greater(witness_, codes | 0x80);
    pin(witness_);
    const U32 even = (U32)_mm256_maddubs_epi16(_mm256_set1_epi16(0x0010), (__m256i)codes);
    const U32 odd = (U32)((I16)codes >> 4);
    out[0] = (F32)(even << 16 & kSignAndMagnitude);
    out[1] = (F32)(odd << 16 & kSignAndMagnitude);
    out[2] = (F32)(even & kSignAndMagnitude);
    out[3] = (F32)(odd & kSignAndMagnitude);
  }

  JAX_FP8_INLINE bool met_nan() const { return Avx2::any((I8)(witness_ == 0xFF)); }

  static void scale_rows(float* values, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) store(values + i, load(values + i) * kRowFactor);
  }

  static void arrange(float* values, int64_t count) {
    for (float* chunk = values; chunk < values + count; chunk += kChunk) {
      F32 v[4];
      for (int i = 0; i < 4; ++i) v[i] = load(chunk + i * kLanes) * kRowFactor;
      DealtOrder<4>::from_columns(v);
      for (int i = 0; i < 4; ++i) store(chunk + i * kLanes, v[i]);
    }
  }

 private:
  U8 witness_ = {};
};

constexpr StreamKernel kSubnormalsAlongK = {stream_by<InF32<SubnormalDecoder, 4>, DType::kE4M3FN>,
                                            SubnormalDecoder::arrange};
constexpr StreamKernel kSubnormalsAlongN = {
    sweep_by<RowsInF32<SubnormalDecoder, 4>, DType::kE4M3FN>, SubnormalDecoder::scale_rows};

}  // namespace

extern constinit const Kernels kAvx2Kernels = [] {
  Kernels kernels = shared_kernels<Avx2Decoder>();
  kernels.stream_along_k.by_subnormals = &kSubnormalsAlongK;
  kernels.stream_along_n.by_subnormals = &kSubnormalsAlongN;
  return kernels;
}();

}  // namespace jax_fp8::cpu
