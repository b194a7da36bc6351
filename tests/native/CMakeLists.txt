option(JAX_FP8_FUZZ "Build the libFuzzer harness, which needs clang" OFF)

enable_testing()

add_compile_options(-Wall -Wextra -ffp-contract=off)

# The oracles touch every element several times, and are not what the sanitizers are here for.
add_library(oracles STATIC
  array.cc attention.cc codes.cc conversion.cc overwrite.cc product.cc random_attention.cc
  random_cases.cc reduction.cc request.cc shared_work.cc)
target_link_libraries(oracles PUBLIC jax_fp8_cpu)
target_compile_options(oracles PRIVATE -O1 -fno-sanitize=all)

if(JAX_FP8_MODELS)
  set_property(SOURCE test_self_check.cc PROPERTY COMPILE_DEFINITIONS JAX_FP8_MODELS)
  # The models are the same source, so instrumenting both would only add a minute to the build.
  set(levels ${PROJECT_SOURCE_DIR}/ffi/cpu/levels)
  set_property(SOURCE ${levels}/avx512f.cc ${levels}/avx512_bf16.cc TARGET_DIRECTORY jax_fp8_cpu
    APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
endif()

if(JAX_FP8_FUZZ)
  add_executable(fuzz_targets fuzz_targets.cc)
  target_link_libraries(fuzz_targets PRIVATE oracles)
  target_link_options(fuzz_targets PRIVATE -fsanitize=fuzzer)
  return()
endif()

add_library(runner OBJECT main.cc thread_pool.cc)
target_link_libraries(runner PUBLIC oracles)

# A program each, slowest first. The allocation test replaces operator new, which stays its own.
foreach(suite gemm threads self_check allocation attention quantize reduce row_groups random
    epilogue validation schedule dispatch)
  add_executable(test_${suite} test_${suite}.cc)
  target_link_libraries(test_${suite} PRIVATE runner)
  target_compile_options(test_${suite} PRIVATE -O0)
  add_test(NAME ${suite} COMMAND test_${suite})
endforeach()
