// Working memory. It is kept between calls, because a fresh page costs more than filling it.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>

namespace jax_fp8::cpu {

// Hands out the areas of this thread's scratch. Under AddressSanitizer, all that lies between and
// after them is poisoned, so a kernel that overruns its area is caught.
class Arena {
 public:
  // Starts again from the front, with room for at least `floats`. Earlier areas are void.
  explicit Arena(int64_t floats = 0);

  // 64-byte aligned and initialized. Once the room has run out it only counts, and returns null.
  float* take(int64_t floats);

  int64_t floats_taken() const { return taken_; }
  bool fits() const { return taken_ <= room_; }

 private:
  float* data_;
  int64_t room_, taken_ = 0;
};

// Returns make(arena), which takes areas and must not yet touch them: if they do not fit, the
// scratch grows and `make` runs again. They are valid until this thread next lays out its scratch.
template <typename Make>
auto lay_out_scratch(Make&& make) {
  for (Arena arena;; arena = Arena(arena.floats_taken())) {
    if constexpr (std::is_void_v<decltype(make(arena))>) {
      make(arena);
      if (arena.fits()) return;
    } else {
      auto made = make(arena);
      if (arena.fits()) return made;
    }
  }
}

// For memory that is about to be filled. Faulting in small pages can take longer than filling them,
// and a weight on huge pages also streams faster.
void ask_for_huge_pages(void* data, int64_t bytes);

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
