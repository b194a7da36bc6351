// Sorts calls into classes, within which a kernel and XLA's lowering should compare alike.
// `python -m jax_fp8 tune` gives a verdict on each family for each class that it tries.
#pragma once

#include "cuda/plan.h"

namespace jax_fp8::cuda {

// Such as "bf16 by FP8, block scales, 1 row".
std::string shape_class(const GemmProblem& problem);
std::string shape_class(const ReduceProblem& problem);
std::string shape_class(const QuantizeProblem& problem);

}  // namespace jax_fp8::cuda
