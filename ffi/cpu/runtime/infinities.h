// e3m4's infinities. Quantizing makes none, so the quick kernels ignore them, and may give NaN for
// one: a stream kernel reads it as a number, and a zero bf16 term times it is NaN. The drivers find
// that out, and multiply again in plain f32.
#pragma once

#include "cpu/kernels.h"

namespace jax_fp8::cpu {

// e5m2's are not rare, because gradients overflow.
constexpr bool has_rare_infinities(DType t) { return t == DType::kE3M4; }

// Whether an operand that is split into bf16 terms may meet this format.
constexpr bool meets_terms(DType t) { return !format_of(t).has_infinity || has_rare_infinities(t); }

bool holds_rare_infinity(const Kernels& kernels, const Window& codes);

}  // namespace jax_fp8::cpu
