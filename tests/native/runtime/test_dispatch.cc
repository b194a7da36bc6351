// The levels on offer are those that the CPU can run.
#include <cstdlib>

#include "gemm/product.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace jax_fp8::test {
namespace {

// Read from CPUID and XCR0, where the library asks the compiler's run-time.
bool cpu_allows(std::string_view level) {
  if (level == "portable" || level.ends_with("-model")) return true;
#if defined(__x86_64__)
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a = 0, b = 0, c = 0, d = 0, state = 0, more = 0, unused = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  if (!has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
  asm volatile("xgetbv" : "=a"(state), "=d"(unused) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
  __get_cpuid_count(7, 1, &more, &unused, &unused, &unused);
  const bool avx512f =
      has(state, 0xE6) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool avx512 = avx512f && has(c, bit_AVX512VBMI) && has(more, bit_AVX512BF16);
  if (level == "avx2") return has(state, 0x6) && has(b, bit_AVX2);
  if (level == "avx512f") return avx512f;
  if (level == "avx512") return avx512;
  if (level == "amx") return avx512 && has(state, 3 << 17) && has(d, 1 << 22 | 1 << 24);
#elif defined(__aarch64__)
  if (level == "neon") return true;
#endif
  return false;
}

std::string error_from_selecting(std::string_view name) {
  const Level& before = cpu::current_level();
  try {
    cpu::select_level(name);
  } catch (const std::invalid_argument& error) {
    CHECK(&cpu::current_level() == &before);
    return error.what();
  }
  CHECK(cpu::current_level().name == name);
  cpu::select_level(before.name);
  return "";
}

TEST(the_default_is_the_best_level_that_the_cpu_allows) {
  std::string_view best;
  for (const Level& level : cpu::levels()) {
    if (!level.is_model() && level.usable() && level.pays) best = level.name;
  }
  CHECK(cpu::current_level().name == best, cpu::current_level().name);
  // Under an emulator, the caller knows the answer.
  if (const char* known = std::getenv("JAX_FP8_TEST_LEVEL")) CHECK(best == known, best);
  check(random_product({19, 21, 37}), cpu::current_level());
}

TEST(a_level_can_be_selected_only_if_the_cpu_allows_it) {
  for (const Level& level : cpu::levels()) {
    const std::string error = error_from_selecting(level.name);
    CHECK(!level.usable() || cpu_allows(level.name), level.name);
    // AMX also needs the system's permission.
    CHECK(level.usable() || !cpu_allows(level.name) || level.name == "amx", level.name);
    CHECK(level.usable() ? error.empty() : error.starts_with("this machine lacks"), error);
  }
  CHECK(error_from_selecting("sse9").starts_with("unknown CPU level 'sse9'"));
}

}  // namespace
}  // namespace jax_fp8::test
