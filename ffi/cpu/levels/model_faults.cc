#include "cpu/levels/model_faults.h"

#include <algorithm>
#include <cstdlib>

namespace jax_fp8::cpu {

ModelFault model_fault = [] {
  const char* name = std::getenv("JAX_FP8_MODEL_FAULT");
  const auto* found = std::ranges::find(kModelFaultNames, std::string_view(name ? name : ""));
  return found == std::end(kModelFaultNames) ? ModelFault::kNone
                                             : static_cast<ModelFault>(found - kModelFaultNames);
}();

}  // namespace jax_fp8::cpu
