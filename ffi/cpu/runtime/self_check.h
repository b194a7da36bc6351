// Runs a level beside the portable one, on small calls that between them reach every kernel.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace jax_fp8::cpu {

// The first call whose results differ, in words, or empty if none does. It takes milliseconds.
std::string self_check(const Kernels& kernels, const Kernels& reference);

}  // namespace jax_fp8::cpu
