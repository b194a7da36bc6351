#include "cpu/runtime/levels.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "call.h"
#include "cpu/runtime/self_check.h"
#include "cpu/runtime/tuning_records.h"

#ifdef JAX_FP8_X86
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#endif

namespace jax_fp8::cpu {

extern const Kernels kPortableKernels, kNeonKernels, kAvx2Kernels, kAvx512fKernels, kIceLakeKernels,
    kZen4Kernels, kAvx512fModelKernels, kIceLakeModelKernels, kZen4ModelKernels;
extern const Bf16Kernels kAvx512Bf16Kernels, kZen4Bf16Kernels, kAmxKernels, kZen4Bf16ModelKernels,
    kAmxModelKernels;

namespace {

bool always() { return true; }
bool never() { return false; }

#ifdef JAX_FP8_X86
bool has_avx2() {
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool is_zen3_or_4() { return __builtin_cpu_is("amdfam19h"); }

bool is_ice_lake_or_later() {
  return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512vbmi");
}

// Zen 3 multiplies and adds subnormals at full speed. Intel's cores take a hundred times as long.
Tuning avx2_tuning() {
  Tuning tuning = kAvx2Tuning;
  tuning.fast_subnormals = is_zen3_or_4();
  return tuning;
}

// These differ only in the register tile's loads, and add in the same order.
const Kernels& avx512f_kernels() {
  if (is_zen3_or_4()) return kZen4Kernels;
  return is_ice_lake_or_later() ? kIceLakeKernels : kAvx512fKernels;
}

const Bf16Kernels* bf16_kernels() {
  return is_zen3_or_4() ? &kZen4Bf16Kernels : &kAvx512Bf16Kernels;
}

bool has_avx512f() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512() {
  return has_avx512f() && __builtin_cpu_supports("avx512vbmi") &&
         __builtin_cpu_supports("avx512bf16");
}

bool has_amx() {
#ifdef __linux__
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return has_avx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

// With the record's own caches, as a software model has them on any machine.
Kernels typical(Kernels kernels, const Tuning& tuning, const Bf16Kernels* bf16 = nullptr) {
  kernels.bf16 = bf16;
  kernels.tuning = tuning;
  return kernels;
}

Kernels tuned(const Kernels& kernels, Tuning tuning, const Bf16Kernels* bf16 = nullptr) {
  tuning.caches = detect_caches(tuning.caches);
  return typical(kernels, tuning, bf16);
}

// Whether a level may be used. Each is checked once, and a failure is reported then.
bool passes_check(const Level& level) {
  static std::mutex mutex;
  static std::vector<std::optional<bool>> verdicts(levels().size());
  const std::lock_guard lock(mutex);
  std::optional<bool>& verdict = verdicts[&level - levels().data()];
  if (verdict) return *verdict;
  const std::string failure = self_check(level.kernels, levels().front().kernels);
  if (!failure.empty()) {
    std::fprintf(
        stderr,
        "jax_fp8: warning: the CPU level '%s' failed its self-check (%s), so a slower "
        "level takes its place. Please report this, with your CPU's model, your compiler's "
        "version and the output of `python -m jax_fp8`.\n",
        std::string(level.name).c_str(), failure.c_str());
  }
  verdict = failure.empty();
  return *verdict;
}

// The best level under `end` that runs here, pays and passes.
const Level* best_below(const Level* end) {
  for (const Level* level = end - 1; level > levels().data(); --level) {
    if (level->usable() && level->pays && passes_check(*level)) return level;
  }
  return levels().data();
}

std::atomic<const Level*> selected = nullptr;

}  // namespace

std::span<const Level> levels() {
  static const Level table[] = {
      {"portable", tuned(kPortableKernels, kPortableTuning), always},
#ifdef JAX_FP8_NEON
      {"neon", tuned(kNeonKernels, kNeonTuning), always},
#else
      {"neon", {}, never},
#endif
#ifdef JAX_FP8_X86
      {"avx2", tuned(kAvx2Kernels, avx2_tuning()), has_avx2},
      {"avx512f", tuned(avx512f_kernels(), kAvx512fTuning), has_avx512f},
      // On Intel's cores vdpbf16ps does half the work of f32 multiply-adds in the same time.
      {"avx512", tuned(avx512f_kernels(), kAvx512Tuning, bf16_kernels()), has_avx512,
       !__builtin_cpu_is("intel")},
      {"amx", tuned(kIceLakeKernels, kAmxTuning, &kAmxKernels), has_amx},
#else
      {"avx2", {}, never},
      {"avx512f", {}, never},
      {"avx512", {}, never},
      {"amx", {}, never},
#endif
#ifdef JAX_FP8_MODELS
      {"avx512f-model", typical(kAvx512fModelKernels, kAvx512fTuning), always},
      {"avx512-model", typical(kZen4ModelKernels, kAvx512Tuning, &kZen4Bf16ModelKernels), always},
      {"amx-model", typical(kIceLakeModelKernels, kAmxTuning, &kAmxModelKernels), always},
#endif
  };
  return table;
}

const Level& current_level() {
  if (const Level* level = selected.load()) return *level;
  static const Level* best =
      best_below(std::to_address(std::ranges::find_if(levels(), &Level::is_model)));
  return *best;
}

void select_level(std::string_view name) {
  const auto level = std::ranges::find(levels(), name, &Level::name);
  const bool known = level != levels().end();
  if (known && level->usable()) {
    const bool sound = level == levels().begin() || passes_check(*level);
    return selected.store(sound ? &*level : best_below(&*level));
  }
  std::string usable;
  for (const Level& each : levels()) {
    if (each.usable()) usable.append(usable.empty() ? "" : ", ").append(each.name);
  }
  refuse(known ? "this machine lacks the CPU level '" : "unknown CPU level '", name,
         "'; it can run ", usable);
}

}  // namespace jax_fp8::cpu
