// The table of targets on the CPU. Handlers, `explain`, the self-check and the tests all read it.
#pragma once

#include "attention_problem.h"
#include "cpu/kernels.h"
#include "cpu/runtime/call_site.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/parallel.h"
#include "gemm_problem.h"
#include "multi_gemm_problem.h"
#include "quantize_problem.h"
#include "reduce_problem.h"
#include "rows_problem.h"
#include "write_problem.h"

namespace jax_fp8::cpu {

// A target's file has two functions: one runs its problem, and one names the kernel that would.
void run(const GemmProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const GemmProblem& problem, const Kernels& kernels);

void run(const MultiGemmProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const MultiGemmProblem& problem, const Kernels& kernels);

void run(const RowsProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const RowsProblem& problem, const Kernels& kernels);

void run(const ReduceProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const ReduceProblem& problem, const Kernels& kernels);

void run(const QuantizeProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const QuantizeProblem& problem, const Kernels& kernels);

void run(const AttentionProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const AttentionProblem& problem, const Kernels& kernels);

void run(const WriteProblem& problem, const Kernels& kernels, const Pool& pool);
Kernel choose_kernel(const WriteProblem& problem, const Kernels& kernels);

// Each function refuses an invalid call.
struct Target {
  const char* name;
  void (*run)(const Call&, const Kernels&, const Pool&);
  Kernel (*choose_kernel)(const Call&, const Kernels&);
  // Null if the target describes every call afresh.
  std::unique_ptr<Prepared> (*prepare)(const Call&) = nullptr;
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

// For a target that a model calls in every layer.
template <auto kDescribe>
constexpr Target prepared_target(const char* name) {
  Target prepared = target<kDescribe>(name);
  prepared.prepare = [](const Call& call) -> std::unique_ptr<Prepared> {
    return std::make_unique<PreparedProblem<kDescribe>>(call);
  };
  return prepared;
}

inline constexpr Target kTargets[] = {
    prepared_target<describe_gemm>("jax_fp8_gemm"),
    target<describe_reduce>("jax_fp8_reduce"),
    target<describe_quantize>("jax_fp8_quantize"),
    prepared_target<describe_attention>("jax_fp8_attention"),
    prepared_target<describe_write>("jax_fp8_write"),
    prepared_target<describe_multi_gemm>("jax_fp8_multi_gemm"),
    prepared_target<describe_rows>("jax_fp8_rows"),
};

inline const Target& target_named(std::string_view name) {
  for (const Target& each : kTargets) {
    if (name == each.name) return each;
  }
  refuse("unknown target '", name, "'");
}

}  // namespace jax_fp8::cpu
