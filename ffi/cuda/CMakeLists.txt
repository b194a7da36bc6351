# The CUDA backend is plain C++. Its kernels travel as text, for NVRTC to compile at run time.
file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_files})
set(KERNEL_FILE_ENTRIES "")
foreach(path IN LISTS kernel_files)
  get_filename_component(name "${path}" NAME)
  file(READ "${path}" text)
  string(APPEND KERNEL_FILE_ENTRIES "{\"${name}\", R\"kernel(${text})kernel\"},\n")
endforeach()

# A verdict of `tune` holds for the sources that decide what a GPU runs, the planners included.
file(GLOB host_files CONFIGURE_DEPENDS *.cc *.h ../*_problem.cc ../index_map.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${host_files})
set(SOURCE_DIGEST "")
foreach(path IN LISTS kernel_files host_files)
  file(SHA256 "${path}" digest)
  string(SHA256 SOURCE_DIGEST "${SOURCE_DIGEST}${digest}")
endforeach()
configure_file(kernel_files.cc.in kernel_files.cc @ONLY)

add_library(jax_fp8_cuda STATIC
  cell_source.cc compiler.cc cublas.cc disk_cache.cc driver.cc families.cc gemm_source.cc
  plan_cublaslt.cc plan_mma.cc plan_quantize.cc plan_reduce.cc plan_wgmma.cc runtime.cc
  shape_class.cc ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.cc)
target_link_libraries(jax_fp8_cuda PUBLIC jax_fp8_core ${CMAKE_DL_LIBS})
# Planning happens once a shape, so size and build time matter more than speed.
target_compile_options(jax_fp8_cuda PRIVATE -Wall -Wextra -O1)

target_sources(_native PRIVATE bindings.cc handlers.cc)
target_link_libraries(_native PRIVATE jax_fp8_cuda)
