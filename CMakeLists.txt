cmake_minimum_required(VERSION 3.24)
project(jax_fp8 LANGUAGES CXX)

option(JAX_FP8_MODELS "Add software models of the AVX-512 and AMX levels, for tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A switch that misses a new format must not build.
add_compile_options(-Werror=switch)

# What every backend shares: validation and problem descriptions.
add_library(jax_fp8_core STATIC
  ffi/attention_problem.cc ffi/call.cc ffi/epilogue.cc ffi/gemm_problem.cc ffi/multi_gemm_problem.cc
  ffi/quantize_problem.cc ffi/reduce_problem.cc ffi/roles.cc ffi/row_groups.cc ffi/rows_problem.cc
  ffi/scale_blocks.cc ffi/score_program.cc ffi/write_problem.cc)
target_include_directories(jax_fp8_core PUBLIC ffi)
target_compile_options(jax_fp8_core PRIVATE -Wall -Wextra)

add_subdirectory(ffi/cpu)

if(NOT SKBUILD)
  # Without Python: the C++ tests, for sanitizers and other architectures.
  add_subdirectory(tests/native)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Headers newer than the run-time stop XLA from starting, so these come from the oldest jaxlib.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# A copy, because an isolated build's jaxlib moves every time and would force a recompile.
file(COPY "${JAXLIB_DIR}/include/xla" DESTINATION "${CMAKE_BINARY_DIR}/include")
add_library(xla_ffi_headers INTERFACE)
target_include_directories(xla_ffi_headers SYSTEM INTERFACE "${CMAKE_BINARY_DIR}/include")

nanobind_add_module(_native STABLE_ABI NOMINSIZE
  ffi/module.cc ffi/python_call.cc ffi/xla_call.cc ffi/cpu/runtime/handlers.cc)
target_link_libraries(_native PRIVATE jax_fp8_cpu xla_ffi_headers)
add_subdirectory(ffi/cuda)
install(TARGETS _native LIBRARY DESTINATION jax_fp8)
