// Sets how this thread treats subnormals, so that a result does not depend on which thread made it.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace jax_fp8::cpu {

enum class Subnormals : bool { kKept, kFlushed };

// Holds until the end of its scope.
class FloatMode {
 public:
  explicit FloatMode(Subnormals wanted) : saved_(read()) {
    write(wanted == Subnormals::kFlushed ? saved_ | kFlushBits : saved_ & ~kFlushBits);
  }
  ~FloatMode() { write(saved_); }

 private:
#if defined(__SSE2__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode)); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  const uint64_t saved_;
};

}  // namespace jax_fp8::cpu
