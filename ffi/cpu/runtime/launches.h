// Counts kernel launches by name, so that tests and `python -m jax_fp8` can see which kernel ran.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace jax_fp8::cpu {

enum class Kernel : uint8_t {
  kStagedAlongK,
  kStagedAlongN,
  kStreamAlongK,
  kStreamAlongN,
  kBlockedF32,
  kBlockedBF16,
  kReduce,
  kQuantize,
  kDequantize,
  kAttentionStream,
  kAttentionBlocked,
  kAttentionBf16,
  kWrite,
  kRows,
};

inline constexpr std::string_view kKernelNames[] = {
    "staged_nk",         "staged_kn",      "stream_nk", "stream_kn",  "blocked_f32",
    "blocked_bf16",      "reduce",         "quantize",  "dequantize", "attention_stream",
    "attention_blocked", "attention_bf16", "write",     "rows"};

inline std::atomic<int64_t> launch_counts[std::size(kKernelNames)];

// The self-check sets this, because its launches are nobody's calls.
inline thread_local bool launches_are_uncounted = false;

inline void count_launch(Kernel kernel) {
  if (launches_are_uncounted) return;
  launch_counts[static_cast<int>(kernel)].fetch_add(1, std::memory_order_relaxed);
}

}  // namespace jax_fp8::cpu
