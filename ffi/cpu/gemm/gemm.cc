// Runs the schedule of one product, or of several that share their lhs.
#include <algorithm>
#include <atomic>
#include <mutex>

#include "cpu/gemm/worker.h"
#include "cpu/runtime/scratch.h"
#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

// The level, with every kernel but the blocked one in f32 priced out.
Kernels in_plain_f32(Kernels kernels) {
  Costs& costs = kernels.tuning.costs;
  costs.stream_nk = costs.staged_nk = costs.stream_kn = {kInfinity, 0};
  kernels.bf16 = nullptr;
  return kernels;
}

void store_absmaxes(const GemmProblem& p, const AbsMaxBits& absmax, const Kernels& kernels) {
  for (size_t i = 0; i < p.results.size(); ++i) {
    const float largest = float_from_bits(absmax[i]);
    if (p.epilogue.results[i].absmax)
      kernels.narrow(&largest, 1, p.results[i].dtype, p.results[i].data);
  }
}

void run_products(std::span<const GemmProblem> products, const Kernels& kernels, const Pool& pool) {
  const Schedule schedule = schedule_gemm(products, kernels, pool.threads);
  if (!schedule.sections.empty()) count_launch(schedule.sections.front().plan.kernel);
  const SharedScratch shared(schedule.shared_floats);
  std::mutex mutex;
  AbsMaxBits absmax[kMaxProducts] = {};
  std::atomic<bool> met_infinity = false;
  run_stages(pool, schedule.threads, schedule.stage_ends, [&](TaskQueue& queue) {
    Worker worker(products, kernels, shared.data());
    while (const auto task = queue.take()) {
      const Section& section =
          *std::ranges::upper_bound(schedule.sections, *task, {}, &Section::end_task);
      worker.run(section, *task - section.first_task);
    }
    if (worker.met_infinity()) met_infinity = true;
    for (size_t i = 0; i < products.size(); ++i) {
      // Most products have no absmax, and need not queue for the lock.
      if (worker.absmax(i) == AbsMaxBits{}) continue;
      const std::lock_guard lock(mutex);
      std::ranges::transform(absmax[i], worker.absmax(i), absmax[i].begin(), std::ranges::max);
    }
  });
  if (met_infinity) return run_products(products, in_plain_f32(kernels), pool);
  for (size_t i = 0; i < products.size(); ++i) store_absmaxes(products[i], absmax[i], kernels);
}

}  // namespace

Kernel choose_kernel(const GemmProblem& p, const Kernels& kernels) {
  return first_plan({&p, 1}, kernels).kernel;
}

void run(const GemmProblem& p, const Kernels& kernels, const Pool& pool) {
  run_products({&p, 1}, kernels, pool);
}

Kernel choose_kernel(const MultiGemmProblem& p, const Kernels& kernels) {
  return first_plan(p.products, kernels).kernel;
}

void run(const MultiGemmProblem& p, const Kernels& kernels, const Pool& pool) {
  run_products(p.products, kernels, pool);
}

}  // namespace jax_fp8::cpu
