// The sizes of this CPU's caches.
#pragma once

#include <cstdint>

namespace jax_fp8::cpu {

// In bytes, for one thread: a cache that hardware threads share counts as its share.
struct Caches {
  int64_t l1, l2;
};

// A size that the system does not give stays as `typical` has it.
Caches detect_caches(Caches typical);

}  // namespace jax_fp8::cpu
