#include "cpu/runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "formats.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
constexpr int64_t kGapFloats = 256;
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
constexpr int64_t kGapFloats = 0;
#endif

namespace jax_fp8::cpu {

constexpr int64_t kHugePage = 2 << 20;

void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  const int64_t whole = (bytes - skipped) / kHugePage * kHugePage;
  if (whole > 0) madvise(static_cast<char*>(data) + skipped, whole, MADV_HUGEPAGE);
#endif
}

// L2 is indexed by physical address, so a block on small pages collides with itself there. Memory
// for cache blocks asks for huge pages.
class Pages {
 public:
  explicit Pages(int64_t floats) {
    const int64_t bytes = floats * sizeof(float);
    alignment_ = bytes >= kHugePage / 4 ? kHugePage : 64;
    const int64_t size = round_up(std::max<int64_t>(bytes, 1), alignment_);
    data_ = static_cast<float*>(operator new(size, std::align_val_t(alignment_)));
    floats_ = size / sizeof(float);
    ask_for_huge_pages(data_, size);
    std::fill_n(data_, floats_, 0.f);
  }
  Pages(const Pages&) = delete;
  ~Pages() {
    ASAN_UNPOISON_MEMORY_REGION(data_, floats_ * sizeof(float));
    operator delete(data_, std::align_val_t(alignment_));
  }

  float* data() const { return data_; }
  int64_t floats() const { return floats_; }

 private:
  float* data_;
  int64_t floats_, alignment_;
};

namespace {

std::atomic<Pages*> idle_shared_pages = nullptr;

// All of it is left poisoned.
void make_room(std::unique_ptr<Pages>& pages, int64_t floats) {
  if (!pages || pages->floats() < floats) {
    pages.reset();  // First, so that the two never exist at once.
    pages = std::make_unique<Pages>(floats);
  }
  ASAN_POISON_MEMORY_REGION(pages->data(), pages->floats() * sizeof(float));
}

}  // namespace

Arena::Arena(int64_t floats) {
  thread_local std::unique_ptr<Pages> pages;
  make_room(pages, floats);
  data_ = pages->data();
  room_ = pages->floats();
}

float* Arena::take(int64_t floats) {
  const int64_t start = taken_;
  taken_ += round_up(floats, 16) + kGapFloats;
  if (!fits()) return nullptr;
  ASAN_UNPOISON_MEMORY_REGION(data_ + start, floats * sizeof(float));
  return data_ + start;
}

SharedScratch::SharedScratch(int64_t floats) {
  if (floats == 0) return;
  pages_.reset(idle_shared_pages.exchange(nullptr));
  make_room(pages_, floats);
  ASAN_UNPOISON_MEMORY_REGION(pages_->data(), floats * sizeof(float));
}

SharedScratch::~SharedScratch() {
  if (pages_) delete idle_shared_pages.exchange(pages_.release());
}

float* SharedScratch::data() const { return pages_ ? pages_->data() : nullptr; }

}  // namespace jax_fp8::cpu
