option(JAX_FP8_FUZZ "Build the libFuzzer harness, which needs clang" OFF)

enable_testing()

add_compile_options(-Wall -Wextra -ffp-contract=off)

# The oracles touch every element several times, and are not what the sanitizers are here for.
add_library(oracles STATIC
  attention/attention.cc attention/overwrite.cc gemm/product.cc quantize/conversion.cc
  reduce/reduction.cc runtime/shared_work.cc support/array.cc support/codes.cc support/request.cc
  targets/random_attention.cc targets/random_cases.cc)
target_include_directories(oracles PUBLIC .)
target_link_libraries(oracles PUBLIC jax_fp8_cpu)
target_compile_options(oracles PRIVATE -O1 -fno-sanitize=all)

if(JAX_FP8_MODELS)
  set_property(SOURCE runtime/test_self_check.cc PROPERTY COMPILE_DEFINITIONS JAX_FP8_MODELS)
  # The models are the same source, so instrumenting both would only add a minute to the build.
  set(levels ${PROJECT_SOURCE_DIR}/ffi/cpu/levels)
  set_property(SOURCE ${levels}/avx512f.cc ${levels}/avx512_bf16.cc TARGET_DIRECTORY jax_fp8_cpu
    APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)
endif()

if(JAX_FP8_FUZZ)
  add_executable(fuzz_targets targets/fuzz_targets.cc)
  target_link_libraries(fuzz_targets PRIVATE oracles)
  target_link_options(fuzz_targets PRIVATE -fsanitize=fuzzer)
  return()
endif()

add_library(runner OBJECT support/main.cc runtime/thread_pool.cc)
target_link_libraries(runner PUBLIC oracles)

# A program each, slowest first. The allocation test replaces operator new, which stays its own.
foreach(path gemm/gemm runtime/threads runtime/self_check runtime/allocation attention/attention
    gemm/multi_gemm gemm/along_n quantize/quantize reduce/reduce gemm/row_groups targets/random gemm/epilogue
    rows/rows attention/write_vectors targets/validation gemm/schedule runtime/dispatch runtime/scratch)
  cmake_path(GET path PARENT_PATH folder)
  cmake_path(GET path FILENAME suite)
  add_executable(test_${suite} ${folder}/test_${suite}.cc)
  target_link_libraries(test_${suite} PRIVATE runner)
  target_compile_options(test_${suite} PRIVATE -O0)
  add_test(NAME ${suite} COMMAND test_${suite})
endforeach()
