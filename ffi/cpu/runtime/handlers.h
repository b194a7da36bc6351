#pragma once

#include <map>
#include <string>

#include "call.h"

namespace jax_fp8::cpu {

// XLA FFI handlers by target name, and then by stage.
std::map<std::string, std::map<std::string, void*>> handlers();

// The state that they keep for each call site, which must be registered before them.
std::map<std::string, void*> state_type();

// The name of the kernel that would run. Refuses the call as its handler would.
std::string kernel_for(std::string_view target, const Call& call);

}  // namespace jax_fp8::cpu
