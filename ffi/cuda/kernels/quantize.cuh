// Quantization and its inverse. Where one team covers a cell, one kernel finds the scale and then
// converts the cell, whose second reading comes from cache. Where several blocks share a cell, a
// first kernel raises its scale atomically: a larger absmax never has a smaller scale.
#pragma once

#include "cells.cuh"

using Vector = Codes<kInputType, kPatchCols>;

constexpr bool kQuantizes = Traits<kOutputType>::kFp8;

// The code of a cell's scale, from the bits of its absmax.
DEVICE u32 scale_code(u32 absmax) {
  if (absmax >= kInfinityBits) return Traits<kScaleType>::kNaN;
  const float largest = decode<kOutputType>(Traits<kOutputType>::kLastFinite);
  const float scale = fmaxf(as_float(absmax) * (1.f / largest), power_of_two(-126));
  if constexpr (kScaleType == Type::e8m0) {
    return (as_bits(scale) + 0x7FFFFF) >> 23;
  } else {
    const u32 nearest = encode<kScaleType>(scale);
    const u32 above = nearest + (decode<kScaleType>(nearest) < scale);
    // Only f16 can overflow. Its largest value then serves, and the data saturates.
    return kScaleType == Type::f16 ? lesser(above, +Traits<kScaleType>::kLastFinite) : above;
  }
}

// `factor` is the scale, or its reciprocal when quantizing.
DEVICE u32 convert(u32 code, float factor) {
  using Out = Traits<kOutputType>;
  const float x = decode<kInputType>(code), scaled = x * factor;
  if constexpr (!kQuantizes) return encode<kOutputType>(scaled);
  if (magnitude_bits(x) >= kInfinityBits || scaled != scaled) return Out::kNaN;
  if constexpr (kQuantizes && !Out::kFnuz && kArchitecture >= 89) {
    return f32_to_finite_fp8<kOutputType>(scaled);
  }
  const u32 magnitude = lesser(round_magnitude<kOutputType>(scaled), +Out::kLastFinite);
  return with_sign_of<kOutputType>(scaled, magnitude);
}

DEVICE void load_patch(const Arguments& args, const Patch& patch, Vector (&rows)[kPatchRows]) {
  UNROLL for (int row = 0; row < kPatchRows; ++row) {
    rows[row].load(args.input, patch.input + row * kInputRowStride);
  }
}

DEVICE void find_scales(const Arguments& args, const Team& team, u32 (&codes)[kSlots]) {
  team.for_each_patch([&](const Patch& patch) {
    Vector rows[kPatchRows];
    load_patch(args, patch, rows);
    UNROLL for (int row = 0; row < kPatchRows; ++row) {
      UNROLL for (int col = 0; col < kPatchCols; ++col) {
        u32& absmax = codes[slot_of(row, col)];
        absmax = greater(absmax, magnitude_bits(decode<kInputType>(rows[row].get(col))));
      }
    }
  });
  team.combine(codes, [](u32 a, u32 b) { return greater(a, b); });
  UNROLL for (u32& code : codes) code = scale_code(code);
}

DEVICE void convert_patch(const Arguments& args, const Patch& patch,
                          const float (&factors)[kSlots]) {
  // A line is a run of the output: a row of the patch, or a column if it is transposed.
  constexpr int kLines = kTransposed ? kPatchCols : 1;
  constexpr int kLength = kTransposed ? kPatchRows : kPatchCols;
  Vector rows[kPatchRows];
  load_patch(args, patch, rows);
  UNROLL for (int line = 0; line < kLines; ++line) {
    Codes<kOutputType, kLength> codes;
    UNROLL for (int i = 0; i < kLength; ++i) {
      const int row = kTransposed ? i : 0, col = kTransposed ? line : i;
      codes.set(i, convert(rows[row].get(col), factors[slot_of(row, col)]));
    }
    codes.store(args.results[0], patch.output + line * kOutputColStride);
  }
}

#if JAX_FP8_SCALES_FIRST
// The host has set the scales to zero.
KERNEL(jax_fp8_find_scales, kThreads, 1) {
  const Team team{Index(args.extents.count)};
  u32 codes[kSlots] = {};
  find_scales(args, team, codes);
  if (!team.leads()) return;
  UNROLL for (int slot = 0; slot < kSlots; ++slot) {
    raise_code<kScaleType>(args.scale, team.slot_offset(slot), codes[slot]);
  }
}
#endif

KERNEL(jax_fp8_quantize, kThreads, 1) {
  const Team team{Index(args.extents.count)};
  u32 codes[kSlots] = {};
  if constexpr (kFindsScales) find_scales(args, team, codes);
  if (!team.has_cell()) return;
  float factors[kSlots];
  UNROLL for (int slot = 0; slot < kSlots; ++slot) {
    if constexpr (kFindsScales) {
      if (team.leads()) store_code<kScaleType>(args.scale, team.slot_offset(slot), codes[slot]);
    } else if constexpr (kHasScale) {
      codes[slot] = load_code<kScaleType>(args.scale, team.slot_offset(slot));
    }
    const float scale = kHasScale ? decode<kScaleType>(codes[slot]) : 1.f;
    factors[slot] = kQuantizes ? 1.f / scale : scale;
  }
  team.for_each_patch([&](const Patch& patch) { convert_patch(args, patch, factors); });
}
