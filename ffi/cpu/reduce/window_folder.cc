#include "cpu/reduce/window_folder.h"

#include <algorithm>
#include <cstring>

namespace jax_fp8::cpu {
namespace {

// With room for the kernels' whole vectors.
constexpr int64_t kBufferFloats = WindowFolder::kBytes / 4 + 256;

template <typename Key>
void keys_to_codes(const Fold& shared, const Key* __restrict keys, int64_t count,
                   Key* __restrict codes) {
  constexpr Key kTop = static_cast<Key>(~0u), kSign = kTop / 2 + 1;
  const Fold fold = shared;
  for (int64_t i = 0; i < count; ++i) {
    const Key positive = (keys[i] - fold.positive_add) ^ fold.positive_xor;
    const Key negative = (keys[i] - fold.negative_add) ^ fold.negative_xor;
    codes[i] = keys[i] == kTop    ? static_cast<Key>(fold.nan_code)
               : positive & kSign ? negative
                                  : positive;
  }
}

}  // namespace

Fold fold_for(Reduction op, DType dtype) {
  if (op == Reduction::kSum) return {.sum = true};
  const uint32_t sign = 1u << (8 * size_of(dtype) - 1), magnitude = sign - 1;
  const Format format = format_of(dtype);
  Fold fold{.nan_code = format.fnuz ? sign : magnitude};
  if (op == Reduction::kAbsMax) {
    fold.negative_xor = sign;
    return fold;
  }
  // Sign-magnitude codes order as integers once the losing sign's magnitudes are flipped.
  const bool is_max = op == Reduction::kMax;
  fold.negative_xor = is_max ? sign | magnitude : 0;
  fold.positive_xor = is_max ? sign : magnitude;
  if (format.fnuz) {
    // Close the gap where -0 would be, which frees the top key for NaN.
    (is_max ? fold.positive_add : fold.negative_add) = -1;
  } else {
    // The losing sign's NaNs have the lowest keys. Wrap them around to the top.
    fold.positive_add = fold.negative_add = format.largest_code + format.has_infinity - magnitude;
  }
  return fold;
}

WindowFolder::WindowFolder(const Kernels& kernels, const Fold& fold, DType dtype, Arena& arena)
    : kernels_(kernels),
      fold_(fold),
      refold_{.sum = fold.sum},
      partial_dtype_(fold.sum ? DType::kF32 : dtype),
      partials_(arena.take(kBufferFloats)),
      columns_(arena.take(kBufferFloats)),
      spare_(arena.take(kBufferFloats)) {}

void WindowFolder::clear(int64_t count) {
  std::memset(partials_, 0, count * size_of(partial_dtype_));
}

Window WindowFolder::columns_of(const Window& window) {
  std::memset(columns_, 0, window.cols * size_of(partial_dtype_));
  kernels_.fold_columns(window, fold_, columns_);
  return {partial_dtype_, columns_, 1, window.cols, 0};
}

void WindowFolder::add(const Window& window, int64_t run) {
  if (run > 1 && window.rows == 1) return kernels_.fold_runs(window, run, fold_, partials_, spare_);
  if (run > 1) return kernels_.fold_runs(columns_of(window), run, refold_, partials_, spare_);
  const bool narrow = window.cols == window.stride && window.cols < kShortRun;
  if (narrow && window.rows >= 1024) return add_narrow_rows(window);
  kernels_.fold_columns(window, fold_, partials_);
}

// Rows that lie end to end fill whole vectors when many are taken as one.
void WindowFolder::add_narrow_rows(const Window& window) {
  const int64_t joined = std::min<int64_t>(128, capacity() / window.cols / 32 * 32);
  const int64_t wide = joined * window.cols, whole = window.rows / joined;
  columns_of({window.dtype, window.data, whole, wide, wide});
  add_partials({partial_dtype_, columns_, joined, window.cols, window.cols});
  kernels_.fold_columns({window.dtype, advance(window.data, window.dtype, whole * wide),
                         window.rows % joined, window.cols, window.cols},
                        fold_, partials_);
}

void WindowFolder::add_partials(const Window& partials) {
  kernels_.fold_columns(partials, refold_, partials_);
}

void WindowFolder::write_results(int64_t count, void* out) const {
  const void* keys = partials_;
  if (size_of(partial_dtype_) == 4) {
    // Sums, or f32 magnitudes, which are their own keys.
    std::memcpy(out, keys, count * 4);
  } else if (size_of(partial_dtype_) == 2) {
    keys_to_codes(fold_, static_cast<const uint16_t*>(keys), count, static_cast<uint16_t*>(out));
  } else {
    keys_to_codes(fold_, static_cast<const uint8_t*>(keys), count, static_cast<uint8_t*>(out));
  }
}

}  // namespace jax_fp8::cpu
