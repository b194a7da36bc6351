#include "cpu/gemm/plan.h"

#include "cpu/gemm/candidates.h"

namespace jax_fp8::cpu {
namespace {

// Of two that cost the same, the earlier is chosen. The last accepts every product.
constexpr const Candidate* kCandidates[] = {&kStreamNK, &kPairedNK,    &kStagedNK,
                                            &kTiledNK,  &kStreamKN,    &kPairedKN,
                                            &kTiledKN,  &kBlockedBF16, &kBlockedF32};

}  // namespace

int64_t shared_floats_limit(int64_t threads) {
  // About the share of L3 that a core has, and enough for every thread to get tiles from it.
  constexpr int64_t kMebibyte = (1 << 20) / sizeof(float);
  return std::clamp<int64_t>(threads, 8, 64) * kMebibyte;
}

GemmPlan plan_gemm(const GemmProblem& p, int64_t m, int64_t n, const Kernels& kernels,
                   int64_t threads) {
  const ProductShape shape{p, m, n, kernels};
  const Candidate* cheapest = std::ranges::min(kCandidates, {}, [&](const Candidate* each) {
    return each->accepts(shape) ? each->cost(shape) : kInfinity;
  });
  return cheapest->plan(shape, threads);
}

}  // namespace jax_fp8::cpu
