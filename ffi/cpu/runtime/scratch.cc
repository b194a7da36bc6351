#include "cpu/runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "formats.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jax_fp8::cpu {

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
#ifdef __linux__
    if (alignment_ == kHugePage) madvise(data_, size, MADV_HUGEPAGE);
#endif
    std::fill_n(data_, floats_, 0.f);
  }
  Pages(const Pages&) = delete;
  ~Pages() { operator delete(data_, std::align_val_t(alignment_)); }

  float* data() const { return data_; }
  int64_t floats() const { return floats_; }

 private:
  static constexpr int64_t kHugePage = 2 << 20;
  float* data_;
  int64_t floats_, alignment_;
};

namespace {

std::atomic<Pages*> idle_shared_pages = nullptr;

void make_room(std::unique_ptr<Pages>& pages, int64_t floats) {
  if (pages && pages->floats() >= floats) return;
  pages.reset();  // First, so that the two never exist at once.
  pages = std::make_unique<Pages>(floats);
}

}  // namespace

float* thread_scratch(int64_t floats) {
  thread_local std::unique_ptr<Pages> pages;
  make_room(pages, floats);
  return pages->data();
}

SharedScratch::SharedScratch(int64_t floats) {
  if (floats == 0) return;
  pages_.reset(idle_shared_pages.exchange(nullptr));
  make_room(pages_, floats);
}

SharedScratch::~SharedScratch() {
  if (pages_) delete idle_shared_pages.exchange(pages_.release());
}

float* SharedScratch::data() const { return pages_ ? pages_->data() : nullptr; }

}  // namespace jax_fp8::cpu
