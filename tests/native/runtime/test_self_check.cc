// The self-check passes a sound level, and notices a fault in any of its kernels.
#include "cpu/runtime/launches.h"
#include "cpu/runtime/self_check.h"
#include "support/check.h"

#ifdef JAX_FP8_MODELS
#include "cpu/levels/model_faults.h"
#endif

namespace jax_fp8::test {
namespace {

using namespace cpu;

std::string verdict_on(const Kernels& kernels) { return self_check(kernels, levels()[0].kernels); }

TEST(every_level_passes_and_no_launch_is_counted) {
  for (const Level& level : levels()) {
    if (!level.usable()) continue;
    const std::string failure = verdict_on(level.kernels);
    CHECK(failure.empty(), level.name, ": ", failure);
  }
  for (const auto& count : launch_counts) CHECK(count == 0);
}

// The last level has the most kernels.
const Level& richest_level() {
  const Level* level = &levels().back();
  while (!level->usable()) --level;
  return *level;
}

// Stands in for a kernel, and does nothing.
template <typename Result, typename... Arguments>
void disable(Result (*&kernel)(Arguments...)) {
  kernel = [](Arguments...) {
    if constexpr (std::is_class_v<Result>) {
      return Result{};
    } else {
      return Result(1);
    }
  };
}

// Points `kernel` at a copy that may be changed.
StreamKernel& own_copy(const StreamKernel*& kernel) {
  static StreamKernel copy;
  copy = *kernel;
  kernel = &copy;
  return copy;
}

#define CHECK_NOTICES(kernel)                            \
  {                                                      \
    Kernels k = sound;                                   \
    Bf16Kernels bf16 = k.bf16 ? *k.bf16 : Bf16Kernels{}; \
    if (k.bf16) k.bf16 = &bf16;                          \
    disable(kernel);                                     \
    CHECK(!verdict_on(k).empty(), #kernel);              \
  }

void check_reaches_every_kernel(Kernels sound) {
  sound.tuning.fast_subnormals = true;
  CHECK_NOTICES(k.widen)
  CHECK_NOTICES(k.widen_scaled)
  CHECK_NOTICES(k.narrow)
  CHECK_NOTICES(k.transpose)
  CHECK_NOTICES(k.scale_runs)
  CHECK_NOTICES(k.scale_sums)
  CHECK_NOTICES(k.apply)
  CHECK_NOTICES(k.absmax)
  CHECK_NOTICES(k.stream_along_k.run)
  CHECK_NOTICES(k.stream_along_k.arrange)
  CHECK_NOTICES(k.stream_along_n.run)
  CHECK_NOTICES(k.staged_along_k.run)
  CHECK_NOTICES(k.fma.run)
  CHECK_NOTICES(k.fold_columns)
  CHECK_NOTICES(k.fold_runs)
  CHECK_NOTICES(k.make_scales)
  CHECK_NOTICES(k.encode)
  CHECK_NOTICES(k.transpose_bytes)
  CHECK_NOTICES(k.attention.dot_vectors)
  CHECK_NOTICES(k.attention.mix_vectors)
  CHECK_NOTICES(k.attention.apply_condition)
  CHECK_NOTICES(k.attention.apply_score_step)
  CHECK_NOTICES(k.attention.survey)
  CHECK_NOTICES(k.attention.weigh)
  CHECK_NOTICES(k.attention.blend)
  if (sound.stream_along_k.by_subnormals)
    CHECK_NOTICES(own_copy(k.stream_along_k.by_subnormals).run)
  if (sound.stream_along_n.by_subnormals)
    CHECK_NOTICES(own_copy(k.stream_along_n.by_subnormals).run)
  if (!sound.bf16) return;
  CHECK_NOTICES(bf16.tile.run)
  CHECK_NOTICES(bf16.widen)
  CHECK_NOTICES(bf16.pair_rows)
  CHECK_NOTICES(bf16.pair_terms)
  if (sound.bf16->tiled_along_k.run) {
    CHECK_NOTICES(bf16.tiled_along_k.pack_tiles)
    CHECK_NOTICES(bf16.tiled_along_k.run)
    CHECK_NOTICES(bf16.tiled_along_n.pack_tiles)
    CHECK_NOTICES(bf16.tiled_along_n.run)
  }
  if (sound.tuning.costs.paired_nk.floor == kInfinity) return;
  CHECK_NOTICES(bf16.stream_along_k.run)
  CHECK_NOTICES(bf16.stream_along_k.arrange)
  CHECK_NOTICES(bf16.stream_along_n.run)
  CHECK_NOTICES(bf16.stream_along_n.arrange)
}

TEST(it_reaches_every_kernel_of_the_best_level) {
  check_reaches_every_kernel(current_level().kernels);
}

TEST(it_reaches_every_kernel_of_the_richest_level) {
  check_reaches_every_kernel(richest_level().kernels);
}

#ifdef JAX_FP8_MODELS
TEST(it_notices_a_fault_in_an_instruction) {
  // The level that first uses each instruction, from the end of the table.
  const std::pair<ModelFault, int> faults[] = {
      {ModelFault::kHalfSubnormals, 3}, {ModelFault::kSignExtension, 3},
      {ModelFault::kNanMask, 3},        {ModelFault::kTableEntry, 2},
      {ModelFault::kPairOrder, 2},      {ModelFault::kStaleTile, 1},
      {ModelFault::kTileLoad, 1}};
  static_assert(std::size(faults) + 1 == std::size(kModelFaultNames));
  for (const auto& [fault, from_end] : faults) {
    model_fault = fault;
    const std::string failure = verdict_on(levels().end()[-from_end].kernels);
    model_fault = ModelFault::kNone;
    CHECK(failure.starts_with("jax_fp8_gemm of "), kModelFaultNames[static_cast<int>(fault)]);
  }
}
#endif

}  // namespace
}  // namespace jax_fp8::test
