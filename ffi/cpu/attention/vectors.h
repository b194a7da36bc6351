// Reads one head's keys or values a block at a time, whichever way they lie, and multiplies rows
// by them.
#pragma once

#include "cpu/attention/pages.h"

namespace jax_fp8::cpu {

// Rows of f32, zero-padded to whole groups.
struct Rows {
  float* data;
  int64_t count, stride;
};

enum class Multiplier {
  kStream,     // Decodes each vector in registers.
  kF32,        // Decodes each block once into panels, for many strips.
  kBf16Terms,  // The same in bf16, which meets the three exact terms of each f32 row.
  kBf16,       // The same with one term: queries are bf16, and weights are rounded to it.
};

inline bool is_paired(Multiplier multiplier) {
  return multiplier == Multiplier::kBf16Terms || multiplier == Multiplier::kBf16;
}

inline const TileKernel& tile_kernel(Multiplier multiplier, const Kernels& kernels) {
  return is_paired(multiplier) ? kernels.bf16->tile : kernels.fma;
}

class VectorProduct {
 public:
  // A product with keys sums over the depth, and one with values over the positions.
  enum class Sums : bool { kOverDepth, kOverPositions };

  VectorProduct(const Kernels& kernels, const Vectors& vectors, int64_t length, Sums sums,
                Multiplier multiplier, Arena& arena);

  void start_head(int64_t head);
  // Nothing is read until it is multiplied.
  void start_block(Range block);

  // These take a part of the block, from a multiple of kPadding into it.
  // The scale of each vector, which multiply() leaves out, times `factor`. Null if all are one.
  const float* scales(Range keys, float factor = 1);
  void multiply(const Rows& rows, Range keys, const Rows& out);
  // For one row of weights, without the vectors whose ceilings hide them, even if they are NaN.
  void mix_visible(float* weights, Range keys, const float* ceilings, float* out);
  // The sum of the block's vectors. `weights` is room for one row of them.
  void add_up(float* weights, float* out);

 private:
  bool scales_vary_along_depth() const;
  // In f32, with any scales that vary along the depth multiplied in.
  Window staged(Range keys) const;
  Window read(Range keys) const;
  void stream(const Rows& rows, const Window& vectors, const Rows& out,
              const char* const* places = nullptr) const;
  void stream_stored(const Rows& rows, Range keys, const Rows& out);
  void pack();
  void multiply_panels(const Rows& rows, Range depth, const float* panels, int64_t cols,
                       const Rows& out);
  int64_t words(int64_t count) const { return depth_in_words(paired_, count); }

  const Kernels& kernels_;
  const Vectors& v_;
  const int64_t length_;
  const Sums sums_;
  const bool packs_, paired_, splits_;
  // Whether the rows of a window are the product's columns.
  const bool dots_;
  PageReader reader_;
  int64_t panel_stride_;
  float *scales_, *spare_, *staged_, *strip_, *panels_;

  Range block_ = {};
  bool has_scales_ = false, is_packed_ = false, has_infinity_ = false;
  Lookahead next_block_;
};

}  // namespace jax_fp8::cpu
