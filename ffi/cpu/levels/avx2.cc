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
  static JAX_FP8_INLINE U16 shift_even(U8 codes, int bits) {
    return (U16)_mm256_maddubs_epi16(_mm256_set1_epi16(1 << bits), (__m256i)codes);
  }
  static JAX_FP8_INLINE bool any(I8 mask) { return _mm256_movemask_epi8((__m256i)mask); }
};

template <DType kType>
using Avx2Decoder = HalfDecoder<Avx2, kType>;

// Converting from f16 bounds the stream kernel, and a shift is faster. A code shifted into an f32
// is exactly 2^(bias - 127) of its value, and subnormal if the code is. The rows make up for most
// of that.
constexpr float kRowFactor = 0x1p112f;
static_assert(kSubnormalStreamLimit / 2 * kRowFactor == 0x1p127f);

template <DType kType>
struct SubnormalDecoder : NonFiniteWitness<Avx2, kType> {
  static constexpr float kChunkFactor = power_of_two(127 - format_of(kType).bias) / kRowFactor;

  // Vector v gets byte v of each four.
  JAX_FP8_INLINE void chunk(const char* from, F32 (&out)[4]) {
    constexpr int kShift = 7 - format_of(kType).mantissa_bits;
    constexpr uint32_t kSignAndMagnitude = 0x80000000 | 0x7F << (16 + kShift);
    const U8 codes = load<U8>(from);
    this->see(codes);
    const U32 even = (U32)Avx2::shift_even(codes, kShift), odd = (U32)((I16)codes >> (8 - kShift));
    out[0] = (F32)(even << 16 & kSignAndMagnitude);
    out[1] = (F32)(odd << 16 & kSignAndMagnitude);
    out[2] = (F32)(even & kSignAndMagnitude);
    out[3] = (F32)(odd & kSignAndMagnitude);
  }
};

bool subnormals_along_k(const StreamArgs& args) {
  bool clean = true;
  with_dtype<is_weight_format>(args.weight.dtype, [&]<DType kType>() {
    clean = stream_by<InF32<SubnormalDecoder<kType>, 4>, kType>(args);
  });
  return clean;
}

bool subnormals_along_n(const StreamArgs& args) {
  bool clean = true;
  with_dtype<is_weight_format>(args.weight.dtype, [&]<DType kType>() {
    clean = sweep_by<RowsInF32<SubnormalDecoder<kType>, 4>, kType>(args);
  });
  return clean;
}

void scale_rows(float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(values + i, load(values + i) * kRowFactor);
}

void scale_and_deal(float* values, int64_t count) {
  for (float* chunk = values; chunk < values + count; chunk += kChunk) {
    F32 v[4];
    for (int i = 0; i < 4; ++i) v[i] = load(chunk + i * kLanes) * kRowFactor;
    DealtOrder<4>::from_columns(v);
    for (int i = 0; i < 4; ++i) store(chunk + i * kLanes, v[i]);
  }
}

constexpr StreamKernel kSubnormalsAlongK = {subnormals_along_k, scale_and_deal};
constexpr StreamKernel kSubnormalsAlongN = {subnormals_along_n, scale_rows};

}  // namespace

extern constinit const Kernels kAvx2Kernels = [] {
  Kernels kernels = shared_kernels<Avx2Decoder>();
  kernels.stream_along_k.by_subnormals = &kSubnormalsAlongK;
  kernels.stream_along_n.by_subnormals = &kSubnormalsAlongN;
  return kernels;
}();

}  // namespace jax_fp8::cpu
