#include "cpu/attention/vectors.h"

#include <utility>

#include "cpu/runtime/infinities.h"

namespace jax_fp8::cpu {

VectorProduct::VectorProduct(const Kernels& kernels, const Vectors& vectors, int64_t length,
                             Sums sums, Multiplier multiplier, Arena& arena)
    : kernels_(kernels),
      v_(vectors),
      length_(length),
      sums_(sums),
      packs_(multiplier != Multiplier::kStream),
      paired_(is_paired(multiplier)),
      splits_(multiplier == Multiplier::kBf16Terms),
      dots_(vectors.along_depth == (sums == Sums::kOverDepth)),
      reader_(kernels, vectors, length, arena) {
  const int64_t keys = round_up(std::min(length, kBlockKeys), kPadding);
  const int64_t depth = round_up(vectors.depth, kPadding);
  const int64_t row = padded_stride(vectors.along_depth ? depth : keys);
  panel_stride_ = words(sums == Sums::kOverDepth ? depth : keys) * kernels.group;
  scales_ = arena.take(kBlockKeys + kPadding);
  spare_ = arena.take(kPadding * row);
  staged_ = arena.take((vectors.along_depth ? keys : depth) * row);
  strip_ = arena.take(packs_ ? kMaxStripRows * kStripStride : 0);
  panels_ = arena.take(packs_ ? keys * depth : 0);
}

void VectorProduct::start_head(int64_t head) { reader_.start_head(head); }

void VectorProduct::start_block(Range block) {
  block_ = block;
  has_scales_ = is_packed_ = false;
}

bool VectorProduct::scales_vary_along_depth() const {
  return v_.scale.present() && !v_.scale.cols.is_constant();
}

const float* VectorProduct::scales(Range keys, float factor) {
  const bool has_own = v_.scale.present() && !scales_vary_along_depth();
  if (!has_own && factor == 1) return nullptr;
  // One strip needs only its own keys' scales, and many share the block's.
  const Range read = packs_ ? block_ : keys;
  if (!packs_ || !std::exchange(has_scales_, true)) {
    if (has_own) {
      reader_.scales_of_keys(read, 0, scales_);
    } else {
      std::fill_n(scales_, read.count, 1.f);
    }
    if (factor != 1) kernels_.scale_runs(scales_, read.count, &factor, read.count);
    std::fill(scales_ + read.count, scales_ + round_up(read.count, kPadding), 0.f);
  }
  return scales_ + (keys.start - read.start);
}

Window VectorProduct::staged(Range keys) const {
  const Window from = reader_.vectors(keys);
  const int64_t stride = padded_stride(from.cols);
  kernels_.widen(from, {staged_, stride, kernels_.group});
  for (int64_t i = 0; scales_vary_along_depth() && i < from.rows; ++i) {
    if (v_.along_depth) {
      reader_.scales_of_depths(keys.start + i, spare_);
    } else {
      reader_.scales_of_keys(keys, i, spare_);
    }
    float* row = staged_ + i * stride;
    kernels_.apply(Op::kMul, row, spare_, spare_, from.cols, row);
  }
  return {DType::kF32, staged_, from.rows, from.cols, stride};
}

Window VectorProduct::read(Range keys) const {
  return scales_vary_along_depth() ? staged(keys) : reader_.vectors(keys);
}

void VectorProduct::stream(const Rows& rows, const Window& vectors, const Rows& out,
                           const char* const* places) const {
  const auto kernel = dots_ ? kernels_.attention.dot_vectors : kernels_.attention.mix_vectors;
  kernel({rows.data, rows.count, rows.stride, vectors, out.data, out.stride, places});
}

void VectorProduct::stream_stored(const Rows& rows, Range keys, const Rows& out) {
  const char* const* places = scales_vary_along_depth() ? nullptr : reader_.places(keys);
  stream(rows, places ? Window{v_.dtype, nullptr, keys.count, v_.depth, 0} : read(keys), out,
         places);
}

void VectorProduct::pack() {
  const Window from = read(block_);
  const int64_t group = kernels_.group, stride = padded_stride(from.cols);
  has_infinity_ = splits_ && holds_rare_infinity(kernels_, from);
  if (!dots_) {
    const Words panels{panels_, group, panel_stride_};
    paired_ ? kernels_.bf16->pair_rows(from, 2 * words(from.rows), panels)
            : kernels_.widen(from, panels);
  }
  for (int64_t done = 0; dots_ && done < from.rows; done += kPadding) {
    const int64_t count = std::min(kPadding, from.rows - done);
    const void* first = advance(from.data, from.dtype, done * from.stride);
    const Window part{from.dtype, first, count, from.cols, from.stride};
    const Words spare{spare_, stride, group};
    paired_ ? kernels_.bf16->widen(part, {}, spare) : kernels_.widen(part, spare);
    kernels_.transpose({DType::kF32, spare_, count, words(from.cols), stride},
                       {panels_ + done / group * panel_stride_, group, panel_stride_});
  }
  const int64_t end = block_.start + block_.count;
  next_block_ = {};
  if (end == length_ || v_.pages.table.present()) return;
  const Window next = reader_.vectors({end, std::min(kBlockKeys, length_ - end)});
  next_block_ = {static_cast<const char*>(next.data), next.rows, next.cols * size_of(next.dtype),
                 next.stride * size_of(next.dtype)};
}

// Adds the product over `depth`, or starts it there if that is the first part.
void VectorProduct::multiply_panels(const Rows& rows, Range depth, const float* panels,
                                    int64_t cols, const Rows& out) {
  Window part{DType::kF32, rows.data + depth.start, rows.count, depth.count, rows.stride};
  const Words strip{strip_, kStripStride, kernels_.group};
  TileArgs args{.strip = strip_,
                .panels = panels + words(depth.start) * kernels_.group,
                .rows = rows.count,
                .cols = cols,
                .depth = words(depth.count),
                .panel_stride = panel_stride_,
                .row_scales = {},
                .col_scales = {},
                .out = out.data,
                .out_stride = out.stride,
                .accumulate = depth.start > 0,
                .lookaheads = &next_block_,
                .lookahead_count = 1};
  if (!paired_) {
    // Scores already lie as a strip does.
    if (rows.stride == kStripStride) {
      args.strip = rows.data + depth.start;
    } else {
      kernels_.widen(part, strip);
    }
    return kernels_.fma.run(args);
  }
  part.cols = 2 * args.depth;
  if (!splits_) {
    for (int64_t i = 0; i < rows.count; ++i) {
      kernels_.narrow(rows.data + i * rows.stride + depth.start, part.cols, DType::kBF16,
                      strip_ + i * kStripStride);
    }
    return kernels_.bf16->tile.run(args);
  }
  for (int term = 0; term < 3; ++term, args.accumulate = true) {
    kernels_.bf16->pair_terms(part, term, false, strip);
    kernels_.bf16->tile.run(args);
  }
}

void VectorProduct::multiply(const Rows& rows, Range keys, const Rows& out) {
  if (packs_ && !std::exchange(is_packed_, true)) pack();
  if (!packs_ || has_infinity_) return stream_stored(rows, keys, out);
  const int64_t group = kernels_.group, skipped = keys.start - block_.start;
  if (sums_ == Sums::kOverPositions)
    return multiply_panels(rows, {0, keys.count}, panels_ + words(skipped) * group, v_.depth, out);
  for (int64_t i = 0; i * kMaxDepth < v_.depth; ++i) {
    multiply_panels(rows, piece({0, v_.depth}, kMaxDepth, i),
                    panels_ + skipped / group * panel_stride_, keys.count, out);
  }
}

void VectorProduct::mix_visible(float* weights, Range keys, const float* ceilings, float* out) {
  const Window vectors = staged(keys);
  const int64_t key_stride = v_.along_depth ? vectors.stride : 1;
  const int64_t depth_stride = v_.along_depth ? 1 : vectors.stride;
  for (int64_t j = 0; j < round_up(keys.count, kPadding); ++j) {
    if (!(ceilings[j] <= kHiddenScore)) continue;
    weights[j] = 0;
    for (int64_t i = 0; i < v_.depth; ++i) staged_[j * key_stride + i * depth_stride] = 0;
  }
  stream({weights, 1, 0}, vectors, {out, 1, 0});
}

void VectorProduct::add_up(float* weights, float* out) {
  std::fill_n(weights, round_up(block_.count, kPadding), 0.f);
  if (const float* own = scales(block_)) {
    std::copy_n(own, block_.count, weights);
  } else {
    std::fill_n(weights, block_.count, 1.f);
  }
  stream_stored({weights, 1, 0}, block_, {out, 1, 0});
}

}  // namespace jax_fp8::cpu
