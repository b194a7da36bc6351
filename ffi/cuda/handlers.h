// The CUDA handlers of the FFI targets.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_fp8::cuda {

struct Handlers {
  const char* target;
  XLA_FFI_Handler* initialize;
  XLA_FFI_Handler* execute;
};

std::vector<Handlers> handlers();

}  // namespace jax_fp8::cuda
