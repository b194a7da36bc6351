// Reductions. A partial result is a u32: the bits of an f32 sum, or a rank whose maximum wins. If
// several blocks share a cell, a second kernel combines their partial results in a fixed order.
#pragma once

#include "cells.cuh"
#include "widen.cuh"

using T = Traits<kType>;
using Vector = Codes<kType, kPatchCols>;

constexpr bool kSum = kOp == Op::sum;
constexpr int kResults = kOp == Op::minmax ? 2 : 1;
constexpr u32 kNaNRank = ~0u;  // Rank 0 stands for no element.

DEVICE u32 combine_partials(u32 a, u32 b) {
  return kSum ? as_bits(as_float(a) + as_float(b)) : greater(a, b);
}

DEVICE bool seeks_minimum(int result) {
  return kOp == Op::min || (kOp == Op::minmax && result == 0);
}

// Sign-magnitude codes order as integers once the negative ones are flipped.
DEVICE u32 rank_of(u32 code, int result) {
  const u32 ascending = code ^ (code & T::kSign ? T::kMask : T::kSign);
  return 1 + (seeks_minimum(result) ? T::kMask - ascending : ascending);
}

DEVICE void store_result(const Arguments& args, int result, i64 index, u32 partial) {
  if constexpr (kSum) {
    store_code<Type::f32>(args.results[0], index, partial);
  } else {
    const u32 ascending = seeks_minimum(result) ? T::kMask - (partial - 1) : partial - 1;
    const u32 code = ascending ^ (ascending & T::kSign ? T::kSign : T::kMask);
    store_code<kType>(args.results[result], index, partial == kNaNRank ? +T::kNaN : code);
  }
}

// Three integer extremes of raw codes, in each 16-bit half, with an 8-bit code in the half's upper
// byte. They give the maximum, minimum, absmax and any NaN, so the loop decodes nothing.
struct Extremes {
  u32 signed_max = 0x80008000, signed_min = 0x7FFF7FFF, unsigned_max = 0;

  DEVICE void add(u32 halves) {
    signed_max = max_s16x2(signed_max, halves);
    signed_min = min_s16x2(signed_min, halves);
    unsigned_max = max_u16x2(unsigned_max, halves);
  }

  DEVICE u32 rank(int half, int result) const {
    const int shift = 16 * half + 16 - 8 * T::kBytes;
    const u32 top = signed_max >> shift & T::kMask, bottom = signed_min >> shift & T::kMask;
    const u32 most_negative = unsigned_max >> shift & T::kMask;
    const u32 magnitude = greater(top & ~T::kSign, most_negative & ~T::kSign);
    if (T::kFnuz ? bottom == T::kSign : magnitude > T::kLastNumber) return kNaNRank;
    if (kOp == Op::absmax) return rank_of(magnitude, result);
    // Among codes of one sign, the signed minimum is the one nearest zero.
    if (seeks_minimum(result)) {
      return rank_of(most_negative & T::kSign ? most_negative : bottom, result);
    }
    return rank_of(top & T::kSign ? bottom : top, result);
  }
};

DEVICE void find_ranks(const Arguments& args, const Team& team, u32 (&ranks)[kResults * kSlots]) {
  // A word of 8-bit codes makes two sets of halves: its even bytes, then its odd ones.
  constexpr int kPerWord = 4 / T::kBytes, kSetsPerWord = kPerWord / 2;
  constexpr int kWords = ceil_div(kPatchCols, kPerWord), kKept = kSlots == 1 ? 1 : kWords;
  Extremes extremes[kKept * kSetsPerWord];
  bool any = false;
  team.for_each_patch([&](const Patch& patch) {
    Vector codes;
    codes.load(args.input, patch.input);
    UNROLL for (int word = 0; word < kWords; ++word) {
      UNROLL for (int set = 0; set < kSetsPerWord; ++set) {
        extremes[word % kKept * kSetsPerWord + set].add(codes.words[word]
                                                        << 8 * (kSetsPerWord - 1 - set));
      }
    }
    any = true;
  });
  if (!any) return;
  UNROLL for (int i = 0; i < lesser(kPatchCols, kKept * kPerWord); ++i) {
    const Extremes& found = extremes[i / kPerWord * kSetsPerWord + i % kSetsPerWord];
    UNROLL for (int result = 0; result < kResults; ++result) {
      u32& rank = ranks[result * kSlots + i % kSlots];
      rank = greater(rank, found.rank(i % kPerWord / kSetsPerWord, result));
    }
  }
}

DEVICE void find_sums(const Arguments& args, const Team& team, u32 (&sums)[kResults * kSlots]) {
  float columns[kPatchCols] = {};
  team.for_each_patch([&](const Patch& patch) {
    Vector codes;
    codes.load(args.input, patch.input);
    UNROLL for (int i = 0; i < kPatchCols; ++i) {
      if constexpr (T::kFp8) {
        const u32 pair = widen_pair<kType>(codes.words[i / 4], i / 2 % 2);
        columns[i] += as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
      } else {
        columns[i] += decode<kType>(codes.get(i));
      }
    }
  });
  UNROLL for (int i = 0; i < kPatchCols; ++i) {
    sums[i % kSlots] = combine_partials(sums[i % kSlots], as_bits(columns[i]));
  }
}

DEVICE i64 workspace_index(int result, i64 index, u32 part) {
  return (index * kResults + result) * kParts + part;
}

KERNEL(jax_fp8_reduce, kThreads, 1) {
  const Team team{Index(args.extents.count)};
  u32 partials[kResults * kSlots] = {};
  if constexpr (kSum) {
    find_sums(args, team, partials);
  } else {
    find_ranks(args, team, partials);
  }
  team.combine(partials, [](u32 a, u32 b) { return combine_partials(a, b); });
  if (!team.leads()) return;
  UNROLL for (int i = 0; i < kResults * kSlots; ++i) {
    const i64 index = team.slot_offset(i % kSlots);
    if constexpr (kParts == 1) {
      store_result(args, i / kSlots, index, partials[i]);
    } else {
      store_code<Type::f32>(args.workspace, workspace_index(i / kSlots, index, team.part),
                            partials[i]);
    }
  }
}

// A warp for each element of the result.
KERNEL(jax_fp8_reduce_parts, kThreads, 1) {
  const u32 lane = thread_index() % 32;
  const i64 index = i64{block_index()} * (kThreads / 32) + thread_index() / 32;
  if (index >= args.extents.count * kSlots) return;
  UNROLL for (int result = 0; result < kResults; ++result) {
    u32 partial = 0;
    for (u32 part = lane; part < kParts; part += 32) {
      const u32 next = load_code<Type::f32>(args.workspace, workspace_index(result, index, part));
      partial = combine_partials(partial, next);
    }
    UNROLL for (u32 bit = 1; bit < 32; bit *= 2) {
      partial = combine_partials(partial, read_lane(partial, lane ^ bit));
    }
    if (lane == 0) store_result(args, result, index, partial);
  }
}
