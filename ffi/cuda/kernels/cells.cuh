// How threads share an array that is cut into cells: the blocks of a scale, or the elements that
// reduce to one result. cell_source.cc defines the constants.
//
// A thread loads a patch of kPatchRows x kPatchCols elements at a time, and kAxes count patches.
// Along each of its two axes a patch lies within one cell, or has a cell for every element; the
// cells that it touches are its slots. A team of kTeam threads walks the patches of the same
// cells, and kParts teams, in different blocks, may share them.
#pragma once

#include "numbers.cuh"

constexpr int kSlots = kSlotRows * kSlotCols;

DEVICE constexpr int slot_of(int row, int col) {
  return row % kSlotRows * kSlotCols + col % kSlotCols;
}

struct Patch {
  i64 input = 0, output = 0;  // Offsets in elements.
  i64 cell = 0;               // The offset of the first slot's scale or result.
  bool inside = true;         // False in the missing end of a partial block.
};

template <int kAxis = kRank - 1>
DEVICE Patch find_patch(Index cell, Index position) {
  constexpr Axis axis = kAxes[kAxis];
  constexpr Index kAlong = (axis.size + axis.block - 1) / axis.block, kBlock = axis.block;
  Patch patch;
  if constexpr (kAxis > 0) {
    patch = find_patch<kAxis - 1>(cell / kAlong, position / kBlock);
    cell %= kAlong;
    position %= kBlock;
  }
  const Index at = cell * kBlock + position;
  patch.input += at * axis.input_stride;
  patch.output += at * axis.output_stride;
  patch.cell += cell * axis.cell_stride;
  if constexpr (axis.size % axis.block != 0) patch.inside &= at < Index(axis.size);
  return patch;
}

// The calling thread's place. Members of a team lie kMemberStride threads apart: next to each other
// if a cell is contiguous, and otherwise far apart, so that neighbours read neighbouring cells.
struct Team {
  static constexpr u32 kPerBlock = kThreads / kTeam;

  Index cells;
  u32 member = thread_index() / kMemberStride % kTeam;
  u32 part = block_index() % kParts;
  Index cell = Index(block_index() / kParts) * kPerBlock +
               (kMemberStride == 1 ? thread_index() / kTeam : thread_index() % kPerBlock);

  DEVICE bool has_cell() const { return cell < cells; }
  DEVICE bool leads() const { return has_cell() && member == 0; }
  DEVICE i64 slot_offset(int slot) const {
    return find_patch(cell, 0).cell + slot / kSlotCols * kSlotRowStride +
           slot % kSlotCols * kSlotColStride;
  }

  template <typename Visit>
  DEVICE void for_each_patch(Visit visit) const {
    if (!has_cell()) return;
#pragma unroll kPatchUnroll
    for (Index at = part * kTeam + member; at < kCellPatches; at += kParts * kTeam) {
      const Patch patch = find_patch(cell, at);
      if (patch.inside) visit(patch);
    }
  }

  // Gives every member the team's combined values, in a fixed order. The whole block calls it.
  template <int kCount, typename Combine>
  DEVICE void combine(u32 (&values)[kCount], Combine both) const {
    constexpr u32 kReach = kMemberStride * kTeam;
    const u32 thread = thread_index();
    UNROLL for (u32 bit = kMemberStride; bit < lesser(kReach, 32u); bit *= 2) {
      UNROLL for (u32& value : values) value = both(value, read_lane(value, thread % 32 ^ bit));
    }
    if constexpr (kReach > 32 && kTeam > 1) {
      constexpr u32 kApart = greater<u32>(kMemberStride, 32);
      auto* shared = reinterpret_cast<u32(*)[kThreads]>(shared_memory());
      UNROLL for (int i = 0; i < kCount; ++i) shared[i][thread] = values[i];
      sync_block();
      const u32 first = thread - thread % kReach + thread % kApart;
      UNROLL for (int i = 0; i < kCount; ++i) values[i] = shared[i][first];
      NO_UNROLL for (u32 other = kApart; other < kReach; other += kApart) {
        UNROLL for (int i = 0; i < kCount; ++i) {
          values[i] = both(values[i], shared[i][first + other]);
        }
      }
    }
  }
};
