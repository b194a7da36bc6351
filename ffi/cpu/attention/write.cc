// Writes windows into an array in place. XLA's CPU backend would widen all of an FP8 or bf16 array.
#include <cstring>

#include "cpu/targets.h"

namespace jax_fp8::cpu {
namespace {

// Empty if the window does not fit.
std::optional<int64_t> offset_of(const WriteProblem& p, int64_t window) {
  const int32_t* start = p.starts + window * p.placed.size();
  int64_t offset = p.window_to.offset(window);
  for (const auto [last_start, stride] : p.placed) {
    if (*start < 0 || *start > last_start) return std::nullopt;
    offset += *start++ * stride;
  }
  return offset;
}

}  // namespace

Kernel choose_kernel(const WriteProblem&, const Kernels&) { return Kernel::kWrite; }

void run(const WriteProblem& p, const Kernels&, const Pool&) {
  if (p.size == 0) return;
  count_launch(Kernel::kWrite);
  if (p.result != p.array) std::memcpy(p.result, p.array, p.size * size_of(p.dtype));
  for (int64_t window = 0; window < p.windows; ++window) {
    const std::optional<int64_t> to = offset_of(p, window);
    if (!to) continue;
    const int64_t from = p.window_from.offset(window);
    for (int64_t i = 0; i < p.runs; ++i) {
      // XLA may pass one buffer as both the array and the update.
      std::memmove(advance(p.result, p.dtype, *to + p.run_to.offset(i)),
                   advance(p.update, p.dtype, from + p.run_from.offset(i)),
                   p.run * size_of(p.dtype));
    }
  }
}

}  // namespace jax_fp8::cpu
