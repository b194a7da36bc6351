#include "cpu/runtime/infinities.h"

#include <algorithm>

namespace jax_fp8::cpu {

bool holds_rare_infinity(const Kernels& kernels, const Window& codes) {
  if (!has_rare_infinities(codes.dtype)) return false;
  // The keys of this fold are the magnitudes, turned so that only an infinity reaches kTop. It also
  // stands in for `nan_code`, whose key is above all others.
  constexpr uint32_t kTop = 0x7F;
  const uint32_t infinity = format_of(codes.dtype).largest_code + 1, turn = kTop ^ infinity;
  const Fold fold{.negative_xor = 0x80 | turn, .positive_xor = turn, .nan_code = infinity};
  constexpr int64_t kColumns = 1024;
  for (int64_t first = 0; first < codes.cols; first += kColumns) {
    const int64_t count = std::min(kColumns, codes.cols - first);
    alignas(64) uint8_t keys[kColumns] = {};
    const void* data = advance(codes.data, codes.dtype, first);
    kernels.fold_columns({codes.dtype, data, codes.rows, count, codes.stride}, fold, keys);
    if (*std::max_element(keys, keys + count) >= kTop) return true;
  }
  return false;
}

}  // namespace jax_fp8::cpu
