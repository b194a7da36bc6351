// The table of targets on the CPU. Handlers, `explain`, the self-check and the tests all read it.
#pragma once

#include "attention_problem.h"
#include "cpu/kernels.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/parallel.h"
#include "gemm_problem.h"
#include "quantize_problem.h"
#include "reduce_problem.h"
#include "write_problem.h"

namespace jax_fp8::cpu {

// A target's file has two functions: one runs its problem, and one names the kernel that would.
void run(const GemmProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(GemmProblem problem, const Kernels& kernels);

void run(const ReduceProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const ReduceProblem& problem, const Kernels& kernels);

void run(const QuantizeProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const QuantizeProblem& problem, const Kernels& kernels);

void run(const AttentionProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const AttentionProblem& problem, const Kernels& kernels);

void run(const WriteProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const WriteProblem& problem, const Kernels& kernels);

// Both functions refuse an invalid call.
struct Target {
  const char* name;
  void (*run)(const Call&, const Kernels&, const Pool&);
  Kernel (*choose_kernel)(const Call&, const Kernels&);
};

template <auto kDescribe>
constexpr Target target(const char* name) {
  return {name,
          [](const Call& call, const Kernels& kernels, const Pool& pool) {
            run(kDescribe(call), kernels, pool);
          },
          [](const Call& call, const Kernels& kernels) {
            return choose_kernel(kDescribe(call), kernels);
          }};
}

inline constexpr Target kTargets[] = {
    target<describe_gemm>("jax_fp8_gemm"),         target<describe_reduce>("jax_fp8_reduce"),
    target<describe_quantize>("jax_fp8_quantize"), target<describe_attention>("jax_fp8_attention"),
    target<describe_write>("jax_fp8_write"),
};

inline const Target& target_named(std::string_view name) {
  for (const Target& each : kTargets) {
    if (name == each.name) return each;
  }
  refuse("unknown target '", name, "'");
}

}  // namespace jax_fp8::cpu
