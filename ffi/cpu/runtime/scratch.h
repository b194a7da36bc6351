// Working memory. It is kept between calls, because a fresh page costs more than filling it.
#pragma once

#include <cstdint>
#include <memory>

namespace jax_fp8::cpu {

// This thread's own: 64-byte aligned, initialized, and valid until its next call.
float* thread_scratch(int64_t floats);

class Pages;

// A block that a call's threads share, aligned and initialized likewise. The process keeps one;
// a call that overlaps another gets its own.
class SharedScratch {
 public:
  explicit SharedScratch(int64_t floats);
  ~SharedScratch();

  float* data() const;

 private:
  std::unique_ptr<Pages> pages_;
};

}  // namespace jax_fp8::cpu
