// 128-bit vectors that the compiler maps to SSE2, NEON or plain registers.
#define JAX_FP8_LANES 4
#define JAX_FP8_REGISTERS 16

#include "cpu/simd/level.h"

namespace jax_fp8::cpu {

extern constinit const Kernels kPortableKernels = shared_kernels<Decoder>();

}  // namespace jax_fp8::cpu
