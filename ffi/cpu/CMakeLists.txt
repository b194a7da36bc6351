# Multiplies fuse only where the source says so: quantizing must match its reference bit for bit.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

add_library(jax_fp8_cpu STATIC
  levels/portable.cc
  attention/attention.cc attention/mask.cc attention/pages.cc attention/tile.cc attention/vectors.cc attention/write.cc
  gemm/blocked_plans.cc gemm/blocked_product.cc gemm/epilogue_runner.cc gemm/gemm.cc
  gemm/operand_reader.cc gemm/packer.cc gemm/plan.cc gemm/schedule.cc gemm/stream_plans.cc
  gemm/stream_product.cc gemm/worker.cc
  quantize/converter.cc quantize/quantize.cc
  reduce/reduce.cc reduce/window_folder.cc
  rows/rows.cc
  runtime/caches.cc runtime/cores.cc runtime/gather.cc runtime/infinities.cc runtime/levels.cc
  runtime/parallel.cc runtime/scratch.cc runtime/self_check.cc runtime/trial.cc)
find_package(Threads REQUIRED)
target_link_libraries(jax_fp8_cpu PUBLIC jax_fp8_core Threads::Threads)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(jax_fp8_cpu PRIVATE levels/avx2.cc levels/avx512f.cc levels/avx512_bf16.cc)
  target_compile_definitions(jax_fp8_cpu PRIVATE JAX_FP8_X86)
  # GCC 12 warns about its own AVX-512 intrinsics.
  set(avx512 -mavx512bw -mavx512dq -mavx512vl -mfma
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)
  set_property(SOURCE levels/avx2.cc PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c -mtune=skylake)
  set_property(SOURCE levels/avx512f.cc PROPERTY COMPILE_OPTIONS ${avx512} -mtune=skylake-avx512)
  set_property(SOURCE levels/avx512_bf16.cc
    PROPERTY COMPILE_OPTIONS ${avx512} -mavx512vbmi -mavx512bf16 -mtune=icelake-server)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(jax_fp8_cpu PRIVATE levels/neon.cc)
  target_compile_definitions(jax_fp8_cpu PRIVATE JAX_FP8_NEON)
endif()

if(JAX_FP8_MODELS)
  target_sources(jax_fp8_cpu PRIVATE
    levels/avx512f_model.cc levels/avx512_bf16_model.cc levels/model_faults.cc)
  set_property(SOURCE runtime/levels.cc PROPERTY COMPILE_DEFINITIONS JAX_FP8_MODELS)
  # Fully optimizing vectors four times as wide as the registers takes minutes.
  set_property(SOURCE levels/avx512f_model.cc levels/avx512_bf16_model.cc
    PROPERTY COMPILE_OPTIONS -Og)
endif()

# These only describe calls, once, so build time matters more than speed.
set_property(SOURCE runtime/self_check.cc runtime/trial.cc PROPERTY COMPILE_OPTIONS -O1)
