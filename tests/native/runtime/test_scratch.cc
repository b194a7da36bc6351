// The arena's areas are apart, and AddressSanitizer sees their edges.
#include <algorithm>
#include <array>

#include "cpu/runtime/scratch.h"
#include "support/check.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace jax_fp8::test {
namespace {

std::array<float*, 3> three_areas(int64_t floats) {
  return cpu::lay_out_scratch([&](cpu::Arena& arena) {
    return std::array{arena.take(floats), arena.take(floats), arena.take(floats)};
  });
}

TEST(areas_are_aligned_and_apart_as_the_scratch_grows) {
  for (const int64_t floats : {1, 16, 1001, 700000, 5}) {
    const auto areas = three_areas(floats);
    for (int i = 0; i < 3; ++i) std::fill_n(areas[i], floats, i);
    for (int i = 0; i < 3; ++i) {
      CHECK(reinterpret_cast<uintptr_t>(areas[i]) % 64 == 0);
      CHECK(std::count(areas[i], areas[i] + floats, i) == floats, floats);
    }
  }
}

TEST(a_smaller_layout_reuses_the_memory) {
  const float* first = three_areas(5000)[0];
  CHECK(three_areas(10)[0] == first);
}

#ifdef __SANITIZE_ADDRESS__
TEST(what_lies_past_an_area_is_poisoned) {
  // The larger layout comes first, so that its areas must be poisoned again.
  for (const int64_t floats : {4096, 64, 7}) {
    for (float* area : three_areas(floats)) {
      CHECK(!__asan_region_is_poisoned(area, floats * sizeof(float)));
      CHECK(__asan_address_is_poisoned(area + floats), floats);
      CHECK(__asan_address_is_poisoned(area + floats + 200), floats);
    }
    const cpu::SharedScratch shared(floats);
    CHECK(!__asan_region_is_poisoned(shared.data(), floats * sizeof(float)));
    CHECK(floats == 4096 || __asan_address_is_poisoned(shared.data() + floats), floats);
  }
}
#endif

}  // namespace
}  // namespace jax_fp8::test
