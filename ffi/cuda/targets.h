// The table of targets on CUDA. Their kernel families are in families.cc.
#pragma once

#include "call.h"
#include "cuda/kernels/arguments.h"

namespace jax_fp8::cuda {

// Each gives the addresses of a call's operands, and is defined beside its target's planner.
Arguments gemm_operands(const Call& call);
Arguments reduce_operands(const Call& call);
Arguments quantize_operands(const Call& call);

struct Target {
  const char* name;
  // XLA takes scratch memory back when the handler returns, while a graph would go on using it. So
  // a target whose calls can need some, having brought no workspace, must stay out of graphs.
  bool joins_graphs;
  Arguments (*operands)(const Call&);
};

inline constexpr Target kTargets[] = {
    {"jax_fp8_gemm", true, gemm_operands},
    {"jax_fp8_reduce", false, reduce_operands},
    {"jax_fp8_quantize", true, quantize_operands},
};

inline const Target& target_named(std::string_view name) {
  for (const Target& each : kTargets) {
    if (name == each.name) return each;
  }
  refuse("unknown target '", name, "'");
}

}  // namespace jax_fp8::cuda
