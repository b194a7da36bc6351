// AVX-512 as Skylake has it. The BF16 and AMX levels use these kernels too, and add their own.
#include "cpu/levels/avx512_instructions.h"
#include "cpu/simd/half_decoder.h"
#include "cpu/simd/level.h"

namespace jax_fp8::cpu {
namespace {

template <DType kType>
using Avx512Decoder = HalfDecoder<Avx512, kType>;

template <TileStyle kStyle>
constexpr Kernels kStyled =
    shared_kernels<Avx512Decoder, BroadcastStep<accumulate, accumulate_word, kStyle>>();

}  // namespace

extern constinit const Kernels JAX_FP8_KERNELS(kAvx512f) = kStyled<kPrefetchingTile>;
extern constinit const Kernels JAX_FP8_KERNELS(kIceLake) = kStyled<kIceLakeTile>;
extern constinit const Kernels JAX_FP8_KERNELS(kZen4) = kStyled<kZen4Tile>;

}  // namespace jax_fp8::cpu
